// A provider on loopback that departs from the standard as one of the large ones does: `node quirks.js NAME STATE.json`.
// It prints its issuer, and each token that is revoked. It signs in whoever STATE.json describes, without a form.

import { generateKeyPairSync, randomUUID, sign } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";

const [name, stateFile] = process.argv.slice(2);
const pick = (claims, names) => Object.fromEntries(names.filter((key) => key in claims).map((key) => [key, claims[key]]));
const hasScope = (request, scope) => request.scope.split(" ").includes(scope);

const DEFAULTS = {
  path: "",
  scopes: ["openid", "email", "profile", "offline_access"],
  discovery: {},
  objection: () => null,
  givesRefreshToken: (request) => hasScope(request, "offline_access"),
  subject: (user) => user.id,
  idClaims: (user) => user,
  accessClaims: () => null,
  userInfo: (user) => pick(user, ["email", "email_verified"]),
};

const QUIRKS = {
  // It has no offline_access, and gives a refresh token again only after consent.
  google: {
    scopes: ["openid", "email", "profile"],
    givesRefreshToken: (request) => request.access_type === "offline" && request.prompt === "consent",
  },
  // Its subjects differ for each client, it never says whether an address is verified, and users may not consent.
  entra: {
    path: "/tenant/v2.0",
    discovery: { cloud_instance_name: "microsoftonline.com", revocation_endpoint: undefined },
    objection: (request) => (request.prompt === "consent" ? "Need admin approval" : null),
    subject: (user, client) => `${user.id}-for-${client}`,
    idClaims: ({ groups = [], ...user }) =>
      groups.length > 200 ? { ...user, _claim_names: { groups: "src1" } } : { ...user, groups },
  },
  // Its ID token is thin, and groups take a scope of their own.
  okta: {
    scopes: [...DEFAULTS.scopes, "groups"],
    idClaims: (user) => pick(user, ["email"]),
    userInfo: (user, request) => pick(user, ["email", "email_verified", hasScope(request, "groups") ? "groups" : ""]),
  },
  // Its roles are only in the access token, and its ID tokens may have further audiences.
  keycloak: {
    path: "/realms/corp",
    idClaims: (user, client) => ({ ...pick(user, ["email", "email_verified"]), aud: [client, "account"], azp: client }),
    accessClaims: (user) => ({ realm_access: { roles: user.groups } }),
  },
};

const provider = { ...DEFAULTS, ...QUIRKS[name] };
const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}${provider.path}`;
const keys = generateKeyPairSync("rsa", { modulusLength: 2048 });

// Authorization requests, by code or refresh token, each of which works once, and by access token.
const grants = new Map();
const accessTokens = new Map();

function jwt(claims) {
  const parts = [{ alg: "RS256" }, claims].map((part) => Buffer.from(JSON.stringify(part)).toString("base64url"));
  const signature = sign("sha256", Buffer.from(parts.join(".")), keys.privateKey);
  return [...parts, signature.toString("base64url")].join(".");
}

function grant(request) {
  const token = randomUUID();
  grants.set(token, request);
  return token;
}

function tokens(request, user) {
  const client = request.client_id;
  const iat = Math.floor(Date.now() / 1000);
  const common = { iss: issuer, sub: provider.subject(user, client), iat, exp: iat + 600, jti: randomUUID() };
  const accessClaims = provider.accessClaims(user);
  const accessToken = accessClaims ? jwt({ ...common, ...accessClaims }) : randomUUID();
  accessTokens.set(accessToken, request);
  return {
    token_type: "Bearer",
    access_token: accessToken,
    id_token: jwt({ ...common, aud: client, nonce: request.nonce, ...provider.idClaims(user, client) }),
    refresh_token: provider.givesRefreshToken(request) ? grant(request) : undefined,
  };
}

const ROUTES = {
  "/.well-known/openid-configuration": () => [
    200,
    {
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
      ...provider.discovery,
    },
  ],
  "/keys": () => [200, { keys: [keys.publicKey.export({ format: "jwk" })] }],
  "/authorize": ({ query }) => {
    const hasUnknownScope = query.scope.split(" ").some((scope) => !provider.scopes.includes(scope));
    const error = hasUnknownScope ? "invalid_scope" : provider.objection(query);
    return error ? [400, { error }] : [200, { code: grant(query) }];
  },
  "/token": ({ form, state }) => {
    const token = form.code ?? form.refresh_token;
    const request = grants.get(token);
    return grants.delete(token) ? [200, tokens(request, state.user)] : [400, { error: "invalid_grant" }];
  },
  "/userinfo": ({ headers, state }) => {
    const request = accessTokens.get(headers.authorization.split(" ")[1]);
    const sub = provider.subject(state.user, request.client_id);
    return state.userInfoIsDown ? [503, {}] : [200, { sub, ...provider.userInfo(state.user, request) }];
  },
  "/revoke": ({ form }) => {
    console.log(`revoked ${grants.delete(form.token)}`);
    return [200, {}];
  },
};

server.on("request", async (request, response) => {
  const url = new URL(request.url, issuer);
  const [status, body] = ROUTES[url.pathname.slice(provider.path.length)]({
    query: Object.fromEntries(url.searchParams),
    form: Object.fromEntries(new URLSearchParams(await text(request))),
    headers: request.headers,
    state: JSON.parse(readFileSync(stateFile, "utf8")),
  });
  response.writeHead(status, { "content-type": "application/json" }).end(JSON.stringify(body));
});
console.log(`issuer ${issuer}`);
