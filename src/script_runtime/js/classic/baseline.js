/**
 * @file Records the properties of a set of objects, and tells later whether assignments or deletions have changed them.
 *
 * A loop over all properties costs more than a new context. The comparisons are therefore generated as straight-line
 * code, which V8 reduces to a few loads. This file uses only primordials, because a script may have replaced any other
 * built-in.
 */

import { primordials } from "ext:core/mod.js";

const {
  ArrayPrototypeJoin,
  Function: FunctionConstructor,
  JSONStringify,
  ObjectAssign,
  ObjectHasOwn,
  ObjectSetPrototypeOf,
  ReflectApply,
  ReflectDeleteProperty,
  ReflectGetOwnPropertyDescriptor,
  ReflectGetPrototypeOf,
  ReflectOwnKeys,
  SafeMap,
} = primordials;

/** V8 optimizes only functions of limited size. */
const CONDITIONS_PER_FUNCTION = 150;

/**
 * Returns an array that no change to `Array.prototype` affects. Append to it with `list[list.length] = value`.
 * @returns {any[]}
 */
const createList = () => ObjectSetPrototypeOf([], null);

/** Generates functions that compare properties with their recorded values. */
class ComparisonCompiler {
  /** @type {(() => boolean)[]} */
  comparisons = createList();
  #conditions = createList();
  #constants = createList();
  #names = createList();
  /** @type {Map<unknown, string>} */
  #namesByValue = new SafeMap();

  /** @param {unknown} value */
  #addConstant(value) {
    let name = this.#namesByValue.get(value);
    if (name === undefined) {
      this.#constants[this.#constants.length] = value;
      name = this.#names[this.#names.length] = `c${this.#names.length}`;
      this.#namesByValue.set(value, name);
    }
    return name;
  }

  /**
   * @param {object} object
   * @param {PropertyKey} key
   * @param {PropertyDescriptor} descriptor
   */
  addProperty(object, key, descriptor) {
    if (!descriptor.configurable && !descriptor.writable) return;
    const target = this.#addConstant(object);
    const name = typeof key === "symbol" ? this.#addConstant(key) : JSONStringify(key);
    // After a deletion, an inherited property with the same key can satisfy the cheaper conditions.
    const inherited = findInheritedDescriptor(object, key);
    let condition = descriptor.writable ? `${target}[${name}] === ${this.#addConstant(descriptor.value)}` : "";
    const isDeletionVisible = descriptor.writable && descriptor.value !== undefined && descriptor.value !== inherited?.value;
    if (descriptor.configurable && !isDeletionVisible) {
      if (condition) condition += " && ";
      condition += inherited ? `${this.#addConstant(ObjectHasOwn)}(${target}, ${name})` : `${name} in ${target}`;
    }
    this.#conditions[this.#conditions.length] = condition;
    if (this.#conditions.length >= CONDITIONS_PER_FUNCTION) this.flush();
  }

  flush() {
    const body = `return () => ${ArrayPrototypeJoin(this.#conditions, " && ") || "true"}`;
    const createComparison = FunctionConstructor(ArrayPrototypeJoin(this.#names, ", "), body);
    this.comparisons[this.comparisons.length] = ReflectApply(createComparison, undefined, this.#constants);
    this.#conditions = createList();
    this.#constants = createList();
    this.#names = createList();
    this.#namesByValue.clear();
  }
}

/**
 * @param {object} object
 * @param {PropertyKey} key
 * @returns {PropertyDescriptor | undefined}
 */
function findInheritedDescriptor(object, key) {
  const prototype = ReflectGetPrototypeOf(object);
  if (prototype === null) return undefined;
  return ReflectGetOwnPropertyDescriptor(prototype, key) ?? findInheritedDescriptor(prototype, key);
}

export class Baseline {
  /** @type {object[]} The objects that had no enumerable property, own or inherited. */
  #plainObjects = createList();
  /** @type {{object: object, keys: string[], ownKeyCount: number}[]} The others, with the keys of a for-in loop. */
  #enumerableObjects = createList();
  #comparisons;

  /**
   * Records `roots` and every object that their properties and prototypes lead to, except those in `recordedObjects`.
   * @param {ArrayLike<unknown>} roots
   * @param {Set<unknown>} recordedObjects Receives the recorded objects.
   */
  constructor(roots, recordedObjects) {
    const compiler = new ComparisonCompiler();
    const pending = createList();
    /** @param {unknown} value */
    const visit = (value) => {
      const isObject = typeof value === "function" || (typeof value === "object" && value !== null);
      if (!isObject || recordedObjects.has(value)) return;
      recordedObjects.add(value);
      pending[pending.length] = value;
    };
    for (let index = 0; index < roots.length; index++) visit(roots[index]);
    for (let objectIndex = 0; objectIndex < pending.length; objectIndex++) {
      const object = pending[objectIndex];
      const keys = ReflectOwnKeys(object);
      for (let index = 0; index < keys.length; index++) {
        const descriptor = ObjectSetPrototypeOf(ReflectGetOwnPropertyDescriptor(object, keys[index]), null);
        compiler.addProperty(object, keys[index], descriptor);
        visit(descriptor.value);
        visit(descriptor.get);
        visit(descriptor.set);
      }
      visit(ReflectGetPrototypeOf(object));
      this.#recordEnumerableKeys(object, keys.length);
    }
    compiler.flush();
    this.#comparisons = compiler.comparisons;
  }

  /**
   * @param {object} object
   * @param {number} ownKeyCount
   */
  #recordEnumerableKeys(object, ownKeyCount) {
    const keys = createList();
    for (const key in object) keys[keys.length] = key;
    if (keys.length === 0 && ReflectOwnKeys(ObjectAssign({ __proto__: null }, object)).length === 0) {
      this.#plainObjects[this.#plainObjects.length] = object;
    } else {
      this.#enumerableObjects[this.#enumerableObjects.length] = { object, keys, ownKeyCount };
    }
  }

  /** Deletes the string keys that assignments have added to the plain objects, such as implicit globals. */
  deleteAddedProperties() {
    const objects = this.#plainObjects;
    for (let index = 0; index < objects.length; index++) {
      for (const key in objects[index]) ReflectDeleteProperty(objects[index], key);
    }
  }

  /** Returns whether all recorded properties are unchanged. Call `deleteAddedProperties` first. */
  hasSameProperties() {
    for (let index = 0; index < this.#comparisons.length; index++) if (!this.#comparisons[index]()) return false;
    for (let index = 0; index < this.#enumerableObjects.length; index++) {
      const { object, keys } = this.#enumerableObjects[index];
      let keyCount = 0;
      for (const key in object) if (key !== keys[keyCount++]) return false;
      if (keyCount !== keys.length) return false;
    }
    return true;
  }

  /** Returns whether an assignment has added a symbol key, which for-in does not list. This is the slowest check. */
  hasAddedSymbols() {
    const copy = { __proto__: null };
    for (let index = 0; index < this.#plainObjects.length; index++) ObjectAssign(copy, this.#plainObjects[index]);
    for (let index = 0; index < this.#enumerableObjects.length; index++) {
      const { object, ownKeyCount } = this.#enumerableObjects[index];
      if (ReflectOwnKeys(object).length !== ownKeyCount) return true;
    }
    return ReflectOwnKeys(copy).length > 0;
  }
}
