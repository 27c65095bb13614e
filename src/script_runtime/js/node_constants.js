/** @file The one export of Deno's Node.js layer that deno_crypto imports. */

export const kKeyObject = Symbol("kKeyObject");
