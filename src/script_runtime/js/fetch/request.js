/** @file `Request`. The options that concern a page, a cache or cookies are stored, and have no effect. */

import { AbortController, AbortSignal, URL } from "../web.js";
import { Body, getUsableContent, replaceMessage } from "./body.js";
import { extractContent } from "./body_content.js";
import { Headers } from "./headers.js";
import { defineInterface, expectDictionary } from "./interface.js";
import { expectToken } from "./syntax.js";

/** @typedef {Omit<RequestInit, "body" | "headers"> & {body?: unknown, headers?: unknown}} RequestOptions */

const FORBIDDEN_METHODS = ["CONNECT", "TRACE", "TRACK"];
const REDIRECT_MODES = ["follow", "manual", "error"];
/** @type {Readonly<Required<Omit<RequestInit, "body" | "headers" | "integrity" | "priority" | "referrer" | "window">>>} */
const DEFAULT_SETTINGS = Object.freeze({
  method: "GET",
  redirect: "follow",
  signal: null,
  cache: "default",
  credentials: "same-origin",
  keepalive: false,
  mode: "cors",
  referrerPolicy: "",
});

/**
 * @param {RequestOptions} options
 * @param {typeof DEFAULT_SETTINGS} defaults
 */
function readSettings(options, defaults) {
  const method = expectToken(options.method ?? defaults.method, "method").toUpperCase();
  if (FORBIDDEN_METHODS.includes(method)) throw new TypeError(`fetch cannot send a ${method} request`);
  const { redirect = defaults.redirect, signal = defaults.signal } = options;
  if (!REDIRECT_MODES.includes(redirect)) throw new TypeError("redirect is follow, manual or error");
  if (signal !== null && !(signal instanceof AbortSignal)) throw new TypeError("signal must be an AbortSignal");
  if (options.integrity) throw new TypeError("the option integrity is not supported; compare a digest of the body");
  return {
    method,
    redirect,
    signal,
    cache: options.cache ?? defaults.cache,
    credentials: options.credentials ?? defaults.credentials,
    keepalive: Boolean(options.keepalive ?? defaults.keepalive),
    mode: options.mode ?? defaults.mode,
    referrerPolicy: options.referrerPolicy ?? defaults.referrerPolicy,
  };
}

/**
 * Returns the signal that was passed to `request`. Unlike the getter `signal`, it does not create one.
 * @type {(request: Request) => InstanceType<typeof AbortSignal> | null}
 */
export let getSignal;

export class Request extends Body {
  #url;
  #settings;
  /** @type {InstanceType<typeof AbortSignal> | undefined} */
  #defaultSignal;

  static {
    defineInterface(this);
    getSignal = (request) => request.#settings.signal;
  }

  /**
   * @param {unknown} input A URL, or a `Request` whose body moves to the new one.
   * @param {RequestOptions | null} [init]
   */
  constructor(input, init) {
    const options = expectDictionary(init, "Request");
    const original = input instanceof Request ? input : undefined;
    /** @type {string} */
    const url = original ? original.#url : new URL(String(input)).href;
    /** @type {typeof DEFAULT_SETTINGS} */
    const settings = readSettings(options, original ? original.#settings : DEFAULT_SETTINGS);
    const headers = new Headers(options.headers ?? original?.headers);
    const content = extractContent(options.body, headers);
    const originalContent = original && content === null ? getUsableContent(original) : null;
    if ((content ?? originalContent) !== null && (settings.method === "GET" || settings.method === "HEAD")) {
      throw new TypeError(`a ${settings.method} request cannot have a body`);
    }
    super("request", headers, originalContent?.transfer() ?? content);
    this.#url = url;
    this.#settings = settings;
  }

  get url() {
    return this.#url;
  }

  get method() {
    return this.#settings.method;
  }

  get redirect() {
    return this.#settings.redirect;
  }

  get signal() {
    return this.#settings.signal ?? (this.#defaultSignal ??= new AbortController().signal);
  }

  get cache() {
    return this.#settings.cache;
  }

  get credentials() {
    return this.#settings.credentials;
  }

  get keepalive() {
    return this.#settings.keepalive;
  }

  get mode() {
    return this.#settings.mode;
  }

  get referrerPolicy() {
    return this.#settings.referrerPolicy;
  }

  get referrer() {
    return "about:client";
  }

  get destination() {
    return "";
  }

  get integrity() {
    return "";
  }

  get duplex() {
    return "half";
  }

  clone() {
    const request = new Request(this.#url, this.#settings);
    replaceMessage(request, new Headers(this.headers), getUsableContent(this)?.clone() ?? null);
    return request;
  }
}
