/** @file Nashorn's Java globals. Each use throws an error that says that there is no Java. */

const NAMES = ["Java", "Packages", "JavaImporter", "importPackage", "importClass", "java", "javax"];

/**
 * @param {string} expression
 * @returns {never}
 */
function throwNoJava(expression) {
  throw new Error(`${expression}: there is no Java here, as scripts run in V8; use db, fetch and standard JavaScript`);
}

/** @param {string} name */
function createPlaceholder(name) {
  return new Proxy(function () {}, {
    // A function's own properties stay readable, for error messages and for the comparison with the baseline.
    get: (target, key) =>
      typeof key === "symbol" || key in target ? Reflect.get(target, key) : throwNoJava(`${name}.${key}`),
    apply: () => throwNoJava(name),
    construct: () => throwNoJava(name),
  });
}

export const JAVA_GLOBALS = Object.fromEntries(NAMES.map((name) => [name, createPlaceholder(name)]));
