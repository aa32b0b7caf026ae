// A real OpenID Connect provider on loopback, for the tests of single sign-on.
//
//     node provider.js ACCOUNTS.json REDIRECT_URL CLIENT_SECRET
//
// It prints its issuer once it is listening. It reads the accounts again for each request, so a
// test can change them while it runs. Its sign-in form accepts any password.

import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import Provider from "oidc-provider";

const [accountsFile, redirectUrl, clientSecret] = process.argv.slice(2);
const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");

// The host name differs from the gateway's, so that the browser treats them as different sites.
const issuer = `http://localhost:${server.address().port}`;
const provider = new Provider(issuer, {
  clients: [
    {
      client_id: "allot",
      client_secret: clientSecret,
      redirect_uris: [redirectUrl],
      grant_types: ["authorization_code", "refresh_token"],
    },
  ],
  claims: {
    email: ["email", "email_verified"],
    profile: ["given_name", "teams", "posix"],
  },
  rotateRefreshToken: true,
  findAccount(_context, id) {
    const accounts = JSON.parse(readFileSync(accountsFile, "utf8"));
    const claims = accounts[id];
    if (!claims) return undefined;
    return { accountId: id, claims: () => ({ sub: id, ...claims }) };
  },
});
server.on("request", provider.callback());
console.log(`issuer ${issuer}`);
