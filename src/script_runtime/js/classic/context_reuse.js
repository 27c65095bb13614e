/**
 * @file Decides whether the context may serve another run: only if no built-in object differs from its initial state.
 *
 * Assignments and deletions are found by comparing with a `Baseline`. Every other change needs a reflection function,
 * and those report their target. Large APIs are behind getters, and are compared only after a run that has read one.
 */

import { core, primordials } from "ext:core/mod.js";
import { Baseline } from "./baseline.js";

const { ObjectDefineProperty, ReflectApply, RegExpPrototypeExec, SafeSet } = primordials;

/** @type {Set<unknown>} */
const builtInObjects = new SafeSet();
/** @type {Baseline} */
let standardBaseline;
/** @type {Set<Baseline>} The baselines of the lazy globals that the current run has read. */
const usedBaselines = new SafeSet();
/** Whether the current run may have obtained a symbol, and so may have added a symbol key. */
let mayHaveSymbol = false;
/** Whether a run has made a change that cannot be undone or compared. */
let isTainted = false;

/** @param {unknown} target */
function checkReflectionTarget(target) {
  // A proxy may forward the change to a built-in object.
  isTainted ||= builtInObjects.has(target) || core.isProxy(target);
}

/**
 * Wraps the method or setter `key` of `owner`, so that `onCall` receives the receiver and first argument of each call.
 * @param {any} owner
 * @param {string} key
 * @param {(receiver: unknown, firstArgument: unknown) => void} onCall
 */
function interceptCalls(owner, key, onCall) {
  const descriptor = /** @type {any} */ (Object.getOwnPropertyDescriptor(owner, key));
  const field = descriptor.set ? "set" : "value";
  const original = descriptor[field];
  // Like a built-in method, this is no constructor. A proxy would be slow to compare with the baseline.
  const { [key]: wrapper } = {
    [key](/** @type {unknown[]} */ ...args) {
      onCall(this, args[0]);
      return ReflectApply(original, this, args);
    },
  };
  descriptor[field] = wrapper;
  ObjectDefineProperty(owner, key, descriptor);
}

function interceptReflection() {
  /** @type {[object, string[], Parameters<typeof interceptCalls>[2]][]} */
  const interceptions = [
    [
      Object,
      ["defineProperty", "defineProperties", "setPrototypeOf", "preventExtensions", "freeze", "seal"],
      (_, target) => checkReflectionTarget(target),
    ],
    [Reflect, ["defineProperty", "setPrototypeOf", "preventExtensions"], (_, target) => checkReflectionTarget(target)],
    [Error, ["captureStackTrace"], (_, target) => checkReflectionTarget(target)],
    [Object.prototype, ["__defineGetter__", "__defineSetter__", "__proto__"], checkReflectionTarget],
    [Object, ["getOwnPropertySymbols", "getOwnPropertyDescriptors"], () => (mayHaveSymbol = true)],
    [Reflect, ["ownKeys"], () => (mayHaveSymbol = true)],
    // Its promise could be resolved during a later run.
    [Atomics, ["waitAsync"], () => (isTainted = true)],
  ];
  for (const [owner, keys, onCall] of interceptions) for (const key of keys) interceptCalls(owner, key, onCall);
}

/**
 * Defines a global whose getter calls `onRead`. Assigning to the global works as for any other, and taints the context.
 * @param {string} name
 * @param {unknown} value
 * @param {() => void} onRead
 */
function defineObservedGlobal(name, value, onRead) {
  ObjectDefineProperty(globalThis, name, {
    configurable: true,
    enumerable: false,
    get: () => (onRead(), value),
    set(/** @type {unknown} */ replacement) {
      isTainted = true;
      ObjectDefineProperty(this, name, { __proto__: null, value: replacement, writable: true, configurable: true });
    },
  });
}

/**
 * Defines globals that share one baseline, which is recorded when a run first reads one of them.
 * @param {Record<string, unknown>} values
 * @param {() => unknown[]} [listHiddenObjects] Returns the objects that only instances lead to.
 */
function defineLazyGlobals(values, listHiddenObjects = () => []) {
  const roots = Object.values(values);
  /** @type {Baseline | undefined} */
  let baseline;
  const onRead = () => {
    mayHaveSymbol = true;
    if (!baseline) {
      // The baseline would record what a run has added to `Object.prototype`, for example.
      isTainted ||= hasEnumerableKey(primordials.ObjectPrototype) || hasEnumerableKey(primordials.FunctionPrototype);
      if (isTainted) return;
      isTainted = true;
      baseline = new Baseline(primordials.ArrayPrototypeConcat(roots, listHiddenObjects()), builtInObjects);
      isTainted = false;
    }
    usedBaselines.add(baseline);
  };
  for (const [name, value] of Object.entries(values)) defineObservedGlobal(name, value, onRead);
}

/** @param {object} object */
function hasEnumerableKey(object) {
  for (const key in object) return key !== undefined;
  return false;
}

/**
 * Defines the web globals and, if `isReusable`, records the initial state. A script cannot tell the difference.
 * @param {boolean} isReusable
 * @param {Record<string, any>} webGlobals
 * @param {Record<string, unknown>} javaGlobals
 * @param {unknown[]} hiddenApiObjects
 */
export function recordInitialState(isReusable, webGlobals, javaGlobals, hiddenApiObjects) {
  const { getPrototypeOf } = Object;
  const { iterator, asyncIterator } = Symbol;
  const { URLSearchParams, ReadableStream, crypto } = webGlobals;
  const { Segmenter } = Intl;
  const standardInstances = [
    function* () {},
    async function () {},
    async function* () {},
    [].values(),
    [].values().drop(0),
    Iterator.from({ next: () => ({ done: true, value: undefined }) }),
    ""[Symbol.iterator](),
    "".matchAll(/(?:)/g),
    new Map().values(),
    new Set().values(),
  ];
  // All errors share the accessor functions of `stack`.
  const stackAccessors = Object.values(Object.getOwnPropertyDescriptor(new Error(), "stack") ?? {});
  const roots = [globalThis, Symbol, Proxy, ...standardInstances.map(getPrototypeOf), ...stackAccessors];

  interceptReflection();
  // Every function has these as own properties. If they are not also inherited, `in` suffices to detect their deletion
  // from a built-in function, and `Object.hasOwn` would double the cost of a short run.
  for (const key of ["name", "length"]) Reflect.deleteProperty(Function.prototype, key);
  defineLazyGlobals(webGlobals, () => [
    getPrototypeOf(new URLSearchParams().keys()),
    getPrototypeOf(new ReadableStream()[asyncIterator]()),
    crypto.subtle,
  ]);
  defineLazyGlobals({ Intl }, () => {
    /** @type {any} */
    const segments = new Segmenter().segment("");
    return [getPrototypeOf(segments), getPrototypeOf(segments[iterator]())];
  });
  defineLazyGlobals({ WebAssembly });
  defineLazyGlobals(javaGlobals);
  // A proxy's traps receive symbols.
  for (const [name, value] of Object.entries({ Symbol, Proxy })) {
    defineObservedGlobal(name, value, () => (mayHaveSymbol = true));
  }
  // Its callbacks could execute during a later run.
  defineObservedGlobal("FinalizationRegistry", FinalizationRegistry, () => (isTainted = true));
  if (isReusable) standardBaseline = new Baseline([...roots, ...hiddenApiObjects], builtInObjects);
  isTainted = !isReusable;
  mayHaveSymbol = false;
}

/** @param {Baseline} baseline */
function restoreBaseline(baseline) {
  baseline.deleteAddedProperties();
  return baseline.hasSameProperties() && !(mayHaveSymbol && baseline.hasAddedSymbols());
}

const EMPTY_PATTERN = /(?:)/;

/** Deletes the properties that the last run has added. Returns whether the context is then in its initial state. */
export function restoreContext() {
  if (isTainted || !restoreBaseline(standardBaseline)) return false;
  if (usedBaselines.size > 0) {
    // An operation of `crypto.subtle`, for example, could complete during a later run.
    if (core.eventLoopHasMoreWork()) return false;
    for (const baseline of usedBaselines) if (!restoreBaseline(baseline)) return false;
    usedBaselines.clear();
  }
  mayHaveSymbol = false;
  // Clears `RegExp.$1` and the other static properties of the last match.
  RegExpPrototypeExec(EMPTY_PATTERN, "");
  return true;
}
