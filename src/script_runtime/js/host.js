/** @file The native functions. They cannot be in the snapshot, so `initialize` assigns them when an engine starts. */

export const host = /** @type {Host} */ ({});
