/** @file Loads the page for the current URL, and polls to keep it up to date. */
import { findElement, patchNode, parseHtml } from "./dom.js";
import { describeError, isLoggedIn, sendRequest, showLogin } from "./session.js";

const MIN_POLL_INTERVAL_MS = 1500;
const MAX_POLL_INTERVAL_MS = 15_000;
/** The poll interval as a multiple of the load time, which bounds the database load of an open page. */
const POLL_INTERVAL_FACTOR = 40;
const LOG_TIME_FORMAT = new Intl.DateTimeFormat("en-GB", {
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  fractionalSecondDigits: 3,
  timeZoneName: "short",
});

const main = findElement("#main", HTMLElement);
const errorBanner = findElement("#trouble", HTMLElement);
const liveToggle = findElement("#live", HTMLElement);

let loadController = new AbortController();
let pollTimer = 0;
/** The path of the page in `main`, or "" if the next page must replace it instead of patching it. */
let displayedPath = "";

const getCurrentUrl = () => location.pathname + location.search;

/** @param {string} href */
export function navigate(href) {
  if (href !== getCurrentUrl()) history.pushState(null, "", href);
  return loadPage();
}

/** Loads the current URL and replaces the displayed page. */
export function loadPage() {
  displayedPath = "";
  return refreshPage();
}

/**
 * Replaces the URL and patches the displayed page, preserving focus and scroll position.
 * @param {string} href
 */
export function replaceUrl(href) {
  history.replaceState(null, "", href);
  return refreshPage();
}

export async function refreshPage() {
  clearTimeout(pollTimer);
  loadController.abort();
  if (!isLoggedIn()) return showLogin();
  const { signal } = (loadController = new AbortController());
  const startedAt = performance.now();
  main.ariaBusy = String(!displayedPath);
  try {
    const html = await (await sendRequest(getCurrentUrl(), { signal })).text();
    if (isLoggedIn()) renderPage(findElement("#page", HTMLElement, parseHtml(html)));
    errorBanner.hidden = true;
    main.ariaBusy = "false";
    await Promise.all([updateJobCounts(signal), appendLogLines(signal)]);
  } catch (error) {
    if (signal.aborted || !isLoggedIn()) return;
    showLoadError(describeError(error));
  }
  main.ariaBusy = "false";
  const scaledIntervalMs = (performance.now() - startedAt) * POLL_INTERVAL_FACTOR;
  const pollIntervalMs = Math.min(Math.max(scaledIntervalMs, MIN_POLL_INTERVAL_MS), MAX_POLL_INTERVAL_MS);
  if (!signal.aborted) pollTimer = setTimeout(refreshIfLive, pollIntervalMs);
}

/** Postpones the next refresh, so that rows do not shift under a moving pointer. */
export function postponeRefresh() {
  clearTimeout(pollTimer);
  pollTimer = setTimeout(refreshIfLive, MIN_POLL_INTERVAL_MS);
}

export function refreshIfLive() {
  if (liveToggle.ariaPressed === "true" && !document.hidden && !findElement("#app", HTMLElement).hidden) refreshPage();
}

/** @param {HTMLElement} page */
function renderPage(page) {
  const { title, section, role = "" } = page.dataset;
  document.title = `${title} · pgjobd`;
  findElement("#role", HTMLElement).textContent = role;
  for (const tab of document.querySelectorAll(".top nav a")) {
    tab.ariaCurrent = tab.getAttribute("href") === section ? "page" : null;
  }
  if (displayedPath === location.pathname && main.firstChild) return patchNode(main.firstChild, page);
  replaceContent(page);
  displayedPath = location.pathname;
  page.querySelector(".graph .focus")?.scrollIntoView({ block: "nearest", inline: "center" });
}

/** @param {Node} content */
function replaceContent(content) {
  findElement("#login", HTMLElement).hidden = true;
  findElement("#app", HTMLElement).hidden = false;
  main.replaceChildren(content);
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

/**
 * Marks the displayed page as stale, or shows an error page if no page is displayed.
 * @param {string} reason
 */
function showLoadError(reason) {
  errorBanner.hidden = !displayedPath;
  errorBanner.textContent = `This page is out of date: ${reason}`;
  if (displayedPath) return;
  const errorPage = document.importNode(findElement("#failure", HTMLTemplateElement).content, true);
  findElement("p", HTMLElement, errorPage).textContent = reason;
  if (main.textContent !== errorPage.textContent || findElement("#app", HTMLElement).hidden) replaceContent(errorPage);
}

/** @param {AbortSignal} signal */
async function updateJobCounts(signal) {
  const counters = main.querySelectorAll("[data-count]");
  if (counters.length === 0) return;
  const counts = await (await sendRequest("/counts", { signal })).json();
  for (const counter of counters) {
    const count = counts[counter.getAttribute("data-count") ?? ""];
    counter.textContent = count.toLocaleString("en");
    counter.classList.toggle("none", count === 0);
  }
}

/**
 * Appends a run's new log lines, and scrolls to the end unless the user has scrolled up.
 * @param {AbortSignal} signal
 */
async function appendLogLines(signal) {
  const log = main.querySelector("[data-log]");
  if (!(log instanceof HTMLElement)) return;
  for (let hasMore = true; hasMore; ) {
    const logPage = await (await sendRequest(`${log.dataset.log}?after=${log.dataset.after ?? 0}`, { signal })).json();
    signal.throwIfAborted();
    const isScrolledToEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
    for (const { at, level, message, attempt } of logPage.items) {
      if (String(attempt) !== (log.dataset.attempt ?? "1")) log.append(createElement("h3", `Attempt ${attempt}`));
      log.dataset.attempt = attempt;
      const timestamp = createElement("time", LOG_TIME_FORMAT.format(new Date(at)));
      const line = createElement("p", timestamp, createElement("b", level), createElement("span", message));
      line.dataset.level = level;
      log.append(line);
    }
    if (isScrolledToEnd) log.scrollTop = log.scrollHeight;
    log.dataset.after = logPage.after;
    hasMore = logPage.more;
  }
}

/**
 * @param {string} tag
 * @param {...(Node | string)} children Strings are inserted as text, not parsed as HTML.
 */
function createElement(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}
