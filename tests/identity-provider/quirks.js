// A fake OpenID Connect provider on loopback, which departs from the standard in the same ways as
// one of the large providers.
//
//     node quirks.js NAME STATE.json
//
// NAME is a key of `QUIRKS`. The provider has no sign-in form: it signs in the `user` of
// STATE.json, which it reads again for each request. It prints its issuer once it is listening, and
// a line for each request to revoke a token.

import { generateKeyPairSync, randomUUID, sign } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";

const TOKEN_LIFETIME_SECONDS = 600;

/** With more groups than this, Entra leaves them out of the token and only refers to them. */
const ENTRA_MAX_GROUPS = 200;

/** Returns those of the named claims that are present. */
function pick(claims, names) {
  const presentNames = names.filter((name) => name in claims);
  return Object.fromEntries(presentNames.map((name) => [name, claims[name]]));
}

/** Returns the scopes in the query parameters of an authorization request. */
function requestedScopes(authorization) {
  return authorization.scope.split(" ");
}

/** How a provider behaves unless its quirks say otherwise. */
const DEFAULTS = {
  issuerPath: "",
  scopes: ["openid", "email", "profile", "offline_access"],
  discoveryOverrides: {},
  authorizationError: () => null,
  givesRefreshToken: (authorization) => requestedScopes(authorization).includes("offline_access"),
  subject: (user) => user.id,
  idTokenClaims: (user) => user,
  // Without claims, the access token is opaque rather than a JWT.
  accessTokenClaims: () => null,
  userInfo: (user) => pick(user, ["email", "email_verified"]),
};

const QUIRKS = {
  // Google has no `offline_access` scope, and gives another refresh token only after consent.
  google: {
    scopes: ["openid", "email", "profile"],
    givesRefreshToken(authorization) {
      return authorization.access_type === "offline" && authorization.prompt === "consent";
    },
  },
  // Entra gives a user a different subject for each client, never says whether an address is
  // verified, and does not let users consent.
  entra: {
    issuerPath: "/tenant/v2.0",
    discoveryOverrides: {
      cloud_instance_name: "microsoftonline.com",
      revocation_endpoint: undefined,
    },
    authorizationError(authorization) {
      return authorization.prompt === "consent" ? "Need admin approval" : null;
    },
    subject: (user, clientId) => `${user.id}-for-${clientId}`,
    idTokenClaims({ groups = [], ...claims }) {
      if (groups.length > ENTRA_MAX_GROUPS) return { ...claims, _claim_names: { groups: "src1" } };
      return { ...claims, groups };
    },
  },
  // Okta puts few claims in the ID token, and gives groups only for the scope `groups`.
  okta: {
    scopes: [...DEFAULTS.scopes, "groups"],
    idTokenClaims: (user) => pick(user, ["email"]),
    userInfo(user, authorization) {
      const names = ["email", "email_verified"];
      if (requestedScopes(authorization).includes("groups")) names.push("groups");
      return pick(user, names);
    },
  },
  // Keycloak puts roles only in the access token, and its ID tokens may have further audiences.
  keycloak: {
    issuerPath: "/realms/corp",
    idTokenClaims(user, clientId) {
      const claims = pick(user, ["email", "email_verified"]);
      return { ...claims, aud: [clientId, "account"], azp: clientId };
    },
    accessTokenClaims: (user) => ({ realm_access: { roles: user.groups } }),
  },
};

const [providerName, stateFile] = process.argv.slice(2);
const provider = { ...DEFAULTS, ...QUIRKS[providerName] };
const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}${provider.issuerPath}`;
const signingKeys = generateKeyPairSync("rsa", { modulusLength: 2048 });

/** The authorization request behind each unused code or refresh token. Each works only once. */
const grants = new Map();

/** The authorization request behind each access token. */
const accessTokens = new Map();

function encodeJwtPart(part) {
  return Buffer.from(JSON.stringify(part)).toString("base64url");
}

function signJwt(claims) {
  const signedText = `${encodeJwtPart({ alg: "RS256" })}.${encodeJwtPart(claims)}`;
  const signature = sign("sha256", Buffer.from(signedText), signingKeys.privateKey);
  return `${signedText}.${signature.toString("base64url")}`;
}

/** Returns a new code or refresh token. */
function issueGrant(authorization) {
  const grant = randomUUID();
  grants.set(grant, authorization);
  return grant;
}

function issueTokens(authorization, user) {
  const clientId = authorization.client_id;
  const nowSeconds = Math.floor(Date.now() / 1000);
  const commonClaims = {
    iss: issuer,
    sub: provider.subject(user, clientId),
    iat: nowSeconds,
    exp: nowSeconds + TOKEN_LIFETIME_SECONDS,
    jti: randomUUID(),
  };
  const accessClaims = provider.accessTokenClaims(user);
  const accessToken = accessClaims ? signJwt({ ...commonClaims, ...accessClaims }) : randomUUID();
  accessTokens.set(accessToken, authorization);
  const idToken = signJwt({
    ...commonClaims,
    aud: clientId,
    nonce: authorization.nonce,
    ...provider.idTokenClaims(user, clientId),
  });
  const hasRefreshToken = provider.givesRefreshToken(authorization);
  return {
    token_type: "Bearer",
    access_token: accessToken,
    id_token: idToken,
    refresh_token: hasRefreshToken ? issueGrant(authorization) : undefined,
  };
}

function handleDiscovery() {
  const body = {
    issuer,
    authorization_endpoint: `${issuer}/authorize`,
    token_endpoint: `${issuer}/token`,
    userinfo_endpoint: `${issuer}/userinfo`,
    revocation_endpoint: `${issuer}/revoke`,
    jwks_uri: `${issuer}/keys`,
    scopes_supported: provider.scopes,
    response_types_supported: ["code"],
    subject_types_supported: ["public"],
    id_token_signing_alg_values_supported: ["RS256"],
    ...provider.discoveryOverrides,
  };
  return { status: 200, body };
}

function handleKeys() {
  return { status: 200, body: { keys: [signingKeys.publicKey.export({ format: "jwk" })] } };
}

/** Returns the code in the body, where a real provider would redirect the browser with it. */
function handleAuthorize({ query }) {
  const hasUnknownScope = requestedScopes(query).some((scope) => !provider.scopes.includes(scope));
  const error = hasUnknownScope ? "invalid_scope" : provider.authorizationError(query);
  if (error) return { status: 400, body: { error } };
  return { status: 200, body: { code: issueGrant(query) } };
}

function handleToken({ form, state }) {
  const grant = form.code ?? form.refresh_token;
  const authorization = grants.get(grant);
  if (!authorization) return { status: 400, body: { error: "invalid_grant" } };
  grants.delete(grant);
  return { status: 200, body: issueTokens(authorization, state.user) };
}

function handleUserInfo({ headers, state }) {
  if (state.userInfoIsDown) return { status: 503, body: {} };
  const accessToken = headers.authorization.split(" ")[1];
  const authorization = accessTokens.get(accessToken);
  const sub = provider.subject(state.user, authorization.client_id);
  return { status: 200, body: { sub, ...provider.userInfo(state.user, authorization) } };
}

function handleRevoke({ form }) {
  const wasValid = grants.delete(form.token);
  console.log(`revoked ${wasValid}`);
  return { status: 200, body: {} };
}

const HANDLERS = {
  "/.well-known/openid-configuration": handleDiscovery,
  "/keys": handleKeys,
  "/authorize": handleAuthorize,
  "/token": handleToken,
  "/userinfo": handleUserInfo,
  "/revoke": handleRevoke,
};

server.on("request", async (request, response) => {
  const url = new URL(request.url, issuer);
  const handler = HANDLERS[url.pathname.slice(provider.issuerPath.length)];
  const { status, body } = handler({
    query: Object.fromEntries(url.searchParams),
    form: Object.fromEntries(new URLSearchParams(await text(request))),
    headers: request.headers,
    state: JSON.parse(readFileSync(stateFile, "utf8")),
  });
  response.writeHead(status, { "content-type": "application/json" });
  response.end(JSON.stringify(body));
});
console.log(`issuer ${issuer}`);
