import { SignJWT, createRemoteJWKSet, exportJWK, generateKeyPair, importPKCS8, jwtVerify } from "jose";

export async function run({ url, privateKey }) {
  const signToken = (key) =>
    new SignJWT({ order: 7 }).setProtectedHeader({ alg: "RS256" }).setIssuer("shop").setExpirationTime("1h").sign(key);
  const key = await importPKCS8(privateKey, "RS256", { extractable: true });
  const { kty, n, e } = await exportJWK(key);
  await fetch(`${url}/jwks`, { method: "PUT", body: JSON.stringify({ keys: [{ kty, n, e }] }) });

  const keySet = createRemoteJWKSet(new URL(`${url}/jwks`));
  const token = await signToken(key);
  const { payload } = await jwtVerify(token, keySet, { issuer: "shop" });
  const foreignToken = await signToken((await generateKeyPair("RS256")).privateKey);
  const errorCode = await jwtVerify(foreignToken, keySet).catch((error) => error.code);
  return { token, order: payload.order, errorCode };
}
