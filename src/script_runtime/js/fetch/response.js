/** @file `Response`. */

import { URL } from "../web.js";
import { Body, getUsableContent, replaceMessage } from "./body.js";
import { BodyContent, extractContent } from "./body_content.js";
import { Headers } from "./headers.js";
import { defineInterface, expectDictionary } from "./interface.js";
import { expectStatusText } from "./syntax.js";

/** @typedef {{status?: number, statusText?: string, headers?: unknown}} ResponseOptions */

/**
 * @typedef {object} DaemonResponse
 * @property {string} url
 * @property {boolean} redirected
 * @property {number} status
 * @property {string} status_text
 * @property {import("./headers.js").Header[]} headers
 * @property {Uint8Array<ArrayBuffer>} body
 */

const NULL_BODY_STATUSES = [101, 103, 204, 205, 304];
const REDIRECT_STATUSES = [301, 302, 303, 307, 308];

/** @type {(response: DaemonResponse, requestMethod: string) => Response} */
export let createFetchedResponse;

export class Response extends Body {
  /** @type {{type: ResponseType, url: string, redirected: boolean, status: number, statusText: string}} */
  #metadata;

  static {
    defineInterface(this);
    createFetchedResponse = ({ url, redirected, status, status_text: statusText, headers, body }, requestMethod) => {
      const response = new Response();
      response.#metadata = { type: "basic", url, redirected, status, statusText };
      const hasBody = requestMethod !== "HEAD" && !NULL_BODY_STATUSES.includes(status);
      replaceMessage(response, headers, hasBody ? new BodyContent(body) : null);
      return response;
    };
  }

  /**
   * @param {unknown} [body]
   * @param {ResponseOptions | null} [init]
   */
  constructor(body, init) {
    const options = expectDictionary(init, "Response");
    const status = Math.trunc(Number(options.status ?? 200));
    if (!(status >= 200 && status <= 599)) throw new RangeError(`status must be from 200 to 599, not ${status}`);
    const statusText = expectStatusText(options.statusText ?? "");
    const headers = new Headers(options.headers);
    const content = extractContent(body, headers);
    if (content !== null && NULL_BODY_STATUSES.includes(status)) {
      throw new TypeError(`a response with status ${status} cannot have a body`);
    }
    super("response", headers, content);
    this.#metadata = { type: "default", url: "", redirected: false, status, statusText };
  }

  static error() {
    const response = new Response();
    response.#metadata = { ...response.#metadata, type: "error", status: 0 };
    return response;
  }

  /**
   * @param {unknown} url
   * @param {number} [status]
   */
  static redirect(url, status = 302) {
    const location = new URL(String(url)).href;
    if (!REDIRECT_STATUSES.includes(Number(status))) {
      throw new RangeError(`the status of a redirect must be one of ${REDIRECT_STATUSES.join(", ")}, not ${status}`);
    }
    return new Response(null, { status, headers: { location } });
  }

  /**
   * @param {unknown} value
   * @param {ResponseOptions | null} [init]
   */
  static json(value, init) {
    const text = JSON.stringify(value);
    if (text === undefined) throw new TypeError(`Response.json cannot serialize a value of type ${typeof value}`);
    const { status, statusText, headers: headersInit } = expectDictionary(init, "Response.json");
    const headers = new Headers(headersInit);
    if (!headers.has("content-type")) headers.set("content-type", "application/json");
    return new Response(text, { status, statusText, headers });
  }

  get type() {
    return this.#metadata.type;
  }

  get url() {
    return this.#metadata.url;
  }

  get redirected() {
    return this.#metadata.redirected;
  }

  get status() {
    return this.#metadata.status;
  }

  get statusText() {
    return this.#metadata.statusText;
  }

  get ok() {
    return this.#metadata.status >= 200 && this.#metadata.status <= 299;
  }

  clone() {
    const response = new Response();
    response.#metadata = this.#metadata;
    replaceMessage(response, new Headers(this.headers), getUsableContent(this)?.clone() ?? null);
    return response;
  }
}
