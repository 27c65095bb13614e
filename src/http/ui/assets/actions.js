/** @file Button actions. A button declares its action in `data-` attributes, and the action calls the HTTP API. */
import { findElement, parseHtml } from "./dom.js";
import { navigate, refreshPage } from "./page.js";
import { RequestError, describeError, sendRequest } from "./session.js";

const TOAST_DURATION_MS = 6000;
const dialog = findElement("#dialog", HTMLDialogElement);
const toast = findElement("#toast", HTMLElement);
let toastTimer = 0;

/** @type {WeakSet<Element>} */
const pendingControls = new WeakSet();

/** @param {string} message */
function showToast(message) {
  toast.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), TOAST_DURATION_MS);
}

/**
 * Runs `action`, unless an earlier action of `control` is still pending.
 * @param {Element} control
 * @param {() => Promise<unknown>} action
 * @param {(message: string) => void} showError
 */
async function runExclusive(control, action, showError) {
  if (pendingControls.has(control)) return;
  pendingControls.add(control);
  await action().catch((error) => showError(describeError(error)));
  pendingControls.delete(control);
}

/** @param {HTMLButtonElement} button */
export function handleButtonClick(button) {
  const { post, download, file = "", form, close, confirm: question, follow } = button.dataset;
  if (close !== undefined) dialog.close();
  if (question && !confirm(question)) return;
  if (form) runExclusive(button, () => openForm(form), showToast);
  if (download) runExclusive(button, () => downloadFile(download, file), showToast);
  if (post) runExclusive(button, () => postAction(post, follow !== undefined), showToast);
  button.closest(".menu")?.removeAttribute("open");
}

/**
 * @param {string} path
 * @param {boolean} shouldNavigate Whether to navigate to the run whose id is in the response.
 * @param {string} [body]
 */
async function postAction(path, shouldNavigate, body) {
  const response = await sendRequest(path, { method: "POST", body });
  dialog.close();
  await (shouldNavigate ? navigate(`/runs/${(await response.json()).id}`) : refreshPage());
}

/** @param {string} path */
async function openForm(path) {
  dialog.replaceChildren(parseHtml(await (await sendRequest(path)).text()));
  dialog.showModal();
}

/**
 * @param {string} path
 * @param {string} fileName
 */
async function downloadFile(path, fileName) {
  const blob = await (await sendRequest(path)).blob();
  if (blob.size === 0) throw new RequestError("This run has no output. A script writes some with job.emit(row).");
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** @param {HTMLFormElement} form */
export function submitRun(form) {
  const params = findElement("textarea", HTMLTextAreaElement, form).value.trim() || "{}";
  /** @param {string} message */
  const showError = (message) => void (findElement(".refusal", HTMLElement, form).textContent = message);
  try {
    JSON.parse(params);
  } catch (error) {
    return showError(`The params are not JSON: ${error instanceof Error ? error.message : error}`);
  }
  // Send `params` as typed, because parsing them into JavaScript numbers would lose precision.
  const body = `{"job": ${JSON.stringify(form.dataset.submit)}, "params": ${params}}`;
  runExclusive(form, () => postAction("/api/runs", true, body), showError);
}
