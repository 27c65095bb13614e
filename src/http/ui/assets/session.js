/** @file Login and authenticated requests. The token is in `localStorage`, which is private to this origin. */
import { findElement } from "./dom.js";

const TOKEN_STORAGE_KEY = "pgjobd.token";

/** An expected request failure, with a message for the user. */
export class RequestError extends Error {}

/**
 * Returns the message to display for `error`. Anything but a `RequestError` is a bug, and is also logged.
 * @param {unknown} error
 */
export function describeError(error) {
  if (error instanceof RequestError) return error.message;
  reportError(error);
  return String(error);
}

export const isLoggedIn = () => localStorage.getItem(TOKEN_STORAGE_KEY) !== null;

/**
 * @param {string} path
 * @param {string} token
 * @param {RequestInit} options
 */
async function fetchWithToken(path, token, options = {}) {
  const headers = { authorization: `Bearer ${token}`, "time-zone": Intl.DateTimeFormat().resolvedOptions().timeZone };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new RequestError("the daemon does not answer");
  });
  if (response.ok) return response;
  const { message } = await response.json().catch(() => ({ message: `the answer was ${response.status}` }));
  if (response.status === 401 && token === localStorage.getItem(TOKEN_STORAGE_KEY)) logOut(message);
  throw new RequestError(message);
}

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
export const sendRequest = (path, options) =>
  fetchWithToken(path, localStorage.getItem(TOKEN_STORAGE_KEY) ?? "", options);

/**
 * Stores the token if it is valid, and otherwise shows the login form with the error.
 * @param {string} input The token, optionally quoted or prefixed with "Bearer".
 */
export async function logIn(input) {
  const token = /pgjobd_\w+/.exec(input)?.[0] ?? "none";
  try {
    await fetchWithToken("/api/status", token);
  } catch (error) {
    showLogin(describeError(error));
    return false;
  }
  localStorage.setItem(TOKEN_STORAGE_KEY, token);
  findElement("#login", HTMLFormElement).reset();
  return true;
}

export function logOut(reason = "") {
  localStorage.removeItem(TOKEN_STORAGE_KEY);
  showLogin(reason);
}

export function showLogin(reason = "") {
  document.title = "Log in · pgjobd";
  findElement("#dialog", HTMLDialogElement).close();
  findElement("#main", HTMLElement).replaceChildren();
  findElement("#app", HTMLElement).hidden = true;
  findElement("#login", HTMLElement).hidden = false;
  findElement("#refusal", HTMLElement).textContent = reason;
  findElement("#token", HTMLElement).focus();
}
