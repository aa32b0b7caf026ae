// A real OpenID Connect provider on loopback: `node provider.js ACCOUNTS.json REDIRECT_URL CLIENT_SECRET`.
// It prints its issuer. The accounts are read afresh for each request, and its sign-in form takes any password.

import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import Provider from "oidc-provider";

const [accounts, redirect, secret] = process.argv.slice(2);
const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");

// Under another host name than the gateway's, so that the browser treats the two as different sites.
const issuer = `http://localhost:${server.address().port}`;
const provider = new Provider(issuer, {
  clients: [
    {
      client_id: "allot",
      client_secret: secret,
      redirect_uris: [redirect],
      grant_types: ["authorization_code", "refresh_token"],
    },
  ],
  claims: {
    email: ["email", "email_verified"],
    profile: ["given_name", "teams", "posix"],
  },
  rotateRefreshToken: true,
  findAccount(_context, id) {
    const claims = JSON.parse(readFileSync(accounts, "utf8"))[id];
    return claims && { accountId: id, claims: () => ({ sub: id, ...claims }) };
  },
});
server.on("request", provider.callback());
console.log(`issuer ${issuer}`);
