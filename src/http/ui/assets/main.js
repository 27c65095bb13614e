/** @file The web UI's entry point: registers the event handlers and loads the first page. */
import { handleButtonClick, submitRun } from "./actions.js";
import { findElement } from "./dom.js";
import { replaceUrl, navigate, postponeRefresh, refreshIfLive, loadPage } from "./page.js";
import { logIn, logOut, showLogin } from "./session.js";

const THEME_STORAGE_KEY = "pgjobd.theme";
const SEARCH_DEBOUNCE_MS = 250;
const tokenField = findElement("#token", HTMLInputElement);
let debounceTimer = 0;

/** @param {HTMLFormElement} form */
function applyFilters(form) {
  clearTimeout(debounceTimer);
  if (!form.isConnected) return;
  const query = new URLSearchParams();
  for (const [name, value] of new FormData(form)) if (String(value).trim()) query.append(name, String(value));
  replaceUrl(location.pathname + (query.size ? `?${query}` : ""));
}

/** @param {number} offset */
function moveRowFocus(offset) {
  const rows = [...document.querySelectorAll("main a.lead")];
  const row = rows[rows.findIndex((link) => link.closest("tr, div")?.contains(document.activeElement)) + offset];
  if (row instanceof HTMLElement) row.focus();
}

function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(THEME_STORAGE_KEY) ?? "";
}

document.addEventListener("click", (event) => {
  if (!(event.target instanceof Element)) return;
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (!menu.contains(event.target)) menu.removeAttribute("open");
  }
  const control = event.target.closest("button, a[href^='/']");
  if (control instanceof HTMLButtonElement) return handleButtonClick(control);
  if (!control || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  clearTimeout(debounceTimer);
  (control.hasAttribute("data-stay") ? replaceUrl : navigate)(control.getAttribute("href") ?? "/");
});

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement)) return;
  event.preventDefault();
  if ("filter" in form.dataset) applyFilters(form);
  else if ("submit" in form.dataset) submitRun(form);
  else if (await logIn(tokenField.value)) loadPage();
});

document.addEventListener("input", ({ target }) => {
  if (!(target instanceof Element)) return;
  const form = target.closest("[data-filter]");
  if (!(form instanceof HTMLFormElement)) return;
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(applyFilters, target.matches("[type=search]") ? SEARCH_DEBOUNCE_MS : 0, form);
});

document.addEventListener("keydown", (event) => {
  const { key, target, ctrlKey, metaKey, altKey } = event;
  if (key === "Escape") document.querySelector(".menu[open]")?.removeAttribute("open");
  if (target instanceof HTMLTextAreaElement && key === "Enter" && (ctrlKey || metaKey)) target.form?.requestSubmit();
  if (ctrlKey || metaKey || altKey || (target instanceof Element && target.closest("input, select, dialog"))) return;
  const search = document.getElementById("search");
  if (key === "/" && search) search.focus();
  else if (key === "j" || key === "k") moveRowFocus(key === "j" ? 1 : -1);
  else return;
  event.preventDefault();
});

findElement("#live", HTMLElement).onclick = ({ currentTarget }) => {
  if (!(currentTarget instanceof HTMLElement)) return;
  currentTarget.ariaPressed = String(currentTarget.ariaPressed !== "true");
  refreshIfLive();
};
findElement("#theme", HTMLElement).onclick = () => {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  if (localStorage.getItem(THEME_STORAGE_KEY)) localStorage.removeItem(THEME_STORAGE_KEY);
  else localStorage.setItem(THEME_STORAGE_KEY, systemTheme === "dark" ? "light" : "dark");
  applyTheme();
};
findElement(".skip", HTMLElement).onclick = (event) => {
  event.preventDefault();
  findElement("#main", HTMLElement).focus();
};
findElement("#logout", HTMLElement).onclick = () => logOut();
document.addEventListener("pointermove", ({ target }) => {
  if (target instanceof Element && target.closest(".runs tbody")) postponeRefresh();
});
document.addEventListener("visibilitychange", refreshIfLive);
addEventListener("popstate", loadPage);
// Another tab has logged in or out, or changed the theme.
addEventListener("storage", ({ key }) => (key === THEME_STORAGE_KEY ? applyTheme() : loadPage()));

applyTheme();
// A login link has its token in the URL fragment, which browsers omit from requests and from `Referer`.
const linkToken = location.pathname === "/login" ? location.hash.slice(1) : "";
if (location.pathname === "/login") history.replaceState(null, "", "/");
if (linkToken && "linked" in document.body.dataset) {
  showLogin();
  tokenField.value = linkToken;
} else if (!linkToken || (await logIn(linkToken))) {
  loadPage();
}
