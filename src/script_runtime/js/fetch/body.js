/** @file The members that `Request` and `Response` share: the headers, and the methods that read the body. */

import { parseJson } from "../json.js";
import { Blob, decodeUtf8 } from "../web.js";
import { decodeForm } from "./form_encoding.js";
import { createParsedHeaders } from "./headers.js";

/** @import { BodyContent } from "./body_content.js" */
/** @import { Header, Headers } from "./headers.js" */

/**
 * Returns the content of `body`, or null if it has none. Throws if the content is used or locked.
 * @type {(body: Body) => BodyContent | null}
 */
export let getUsableContent;

/** @type {(body: Body, headers: Headers | Header[], content: BodyContent | null) => void} */
export let replaceMessage;

export class Body {
  #owner;
  /**
   * The headers of a fetched response stay an array until a script reads them.
   * @type {Headers | Header[]}
   */
  #headers;
  #content;

  static {
    getUsableContent = (body) => {
      body.#content?.assertUsable(body.#owner);
      return body.#content;
    };
    replaceMessage = (body, headers, content) => {
      body.#headers = headers;
      body.#content = content;
    };
  }

  /**
   * @param {"request" | "response"} owner Names this object in errors.
   * @param {Headers} headers
   * @param {BodyContent | null} content
   */
  constructor(owner, headers, content) {
    this.#owner = owner;
    this.#headers = headers;
    this.#content = content;
  }

  #readBytes() {
    return getUsableContent(this)?.read() ?? new Uint8Array();
  }

  get headers() {
    if (Array.isArray(this.#headers)) this.#headers = createParsedHeaders(this.#headers);
    return this.#headers;
  }

  get body() {
    return this.#content?.getStream() ?? null;
  }

  get bodyUsed() {
    return this.#content?.isUsed ?? false;
  }

  async bytes() {
    return await this.#readBytes();
  }

  async arrayBuffer() {
    return (await this.#readBytes()).buffer;
  }

  async text() {
    return decodeUtf8(await this.#readBytes());
  }

  async json() {
    return parseJson(decodeUtf8(await this.#readBytes()));
  }

  async blob() {
    return new Blob([await this.#readBytes()], { type: this.headers.get("content-type") ?? "" });
  }

  async formData() {
    return decodeForm(await this.#readBytes(), this.headers.get("content-type"));
  }
}
