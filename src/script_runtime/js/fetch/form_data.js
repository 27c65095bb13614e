/** @file `FormData`: an ordered list of named strings and files. */

import { Blob, File } from "../web.js";
import { defineInterface } from "./interface.js";

/** @typedef {string | InstanceType<typeof File>} FormValue */
/** @typedef {[name: string, value: FormValue]} FormEntry */

/** @param {unknown} value */
const toWellFormedString = (value) => String(value).toWellFormed();

/** @type {(name: unknown, value: unknown, fileName: unknown) => FormEntry} */
function createEntry(name, value, fileName) {
  const key = toWellFormedString(name);
  if (!(value instanceof Blob)) {
    if (fileName !== undefined) throw new TypeError(`the form field "${key}" has a file name, so it must be a Blob`);
    return [key, toWellFormedString(value)];
  }
  if (value instanceof File && fileName === undefined) return [key, value];
  const options = { type: value.type, lastModified: value instanceof File ? value.lastModified : undefined };
  return [key, new File([value], fileName === undefined ? "blob" : String(fileName), options)];
}

export class FormData {
  /** @type {FormEntry[]} */
  #entries = [];

  static {
    defineInterface(this);
  }

  /** @param {undefined} [form] */
  constructor(form) {
    if (form !== undefined) throw new TypeError("FormData takes no argument; call append for each field");
  }

  /** @type {(name: string, value: unknown, fileName?: string) => void} */
  append(name, value, fileName) {
    this.#entries.push(createEntry(name, value, fileName));
  }

  /** @type {(name: string, value: unknown, fileName?: string) => void} */
  set(name, value, fileName) {
    const entry = createEntry(name, value, fileName);
    const firstIndex = this.#entries.findIndex(([key]) => key === entry[0]);
    this.#entries = this.#entries.filter(([key]) => key !== entry[0]);
    this.#entries.splice(firstIndex < 0 ? this.#entries.length : firstIndex, 0, entry);
  }

  /** @param {string} name */
  delete(name) {
    const deletedKey = toWellFormedString(name);
    this.#entries = this.#entries.filter(([key]) => key !== deletedKey);
  }

  /** @param {string} name */
  #findEntries(name) {
    const expectedKey = toWellFormedString(name);
    return this.#entries.filter(([key]) => key === expectedKey);
  }

  /** @param {string} name */
  get(name) {
    return this.#findEntries(name)[0]?.[1] ?? null;
  }

  /** @param {string} name */
  getAll(name) {
    return this.#findEntries(name).map(([, value]) => value);
  }

  /** @param {string} name */
  has(name) {
    return this.#findEntries(name).length > 0;
  }

  entries() {
    return this.#entries.map((entry) => /** @type {FormEntry} */ ([...entry])).values();
  }

  keys() {
    return this.#entries.map(([name]) => name).values();
  }

  values() {
    return this.#entries.map(([, value]) => value).values();
  }

  /**
   * @param {(value: FormValue, name: string, form: FormData) => void} callback
   * @param {unknown} [thisArgument]
   */
  forEach(callback, thisArgument) {
    for (const [name, value] of [...this.#entries]) callback.call(thisArgument, value, name, this);
  }
}
