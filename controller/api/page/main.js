import { offerModels, startChat } from "./chat.js";
import { byId } from "./dom.js";
import { drawFleet } from "./fleet.js";

const POLL_MS = 1500;

// Paths are relative, so that the page works behind a proxy's prefix.
async function ask(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error?.message ?? `The server answered ${response.status}.`);
  throw Object.assign(error, { status: response.status });
}

function showState(text, kind) {
  Object.assign(byId("state"), { textContent: text, className: `badge ${kind}` });
}

function askForKey(problem) {
  byId("key-error").textContent = problem;
  sessionStorage.removeItem("key");
  byId("key-form").hidden = false;
  byId("main").hidden = true;
  byId("summary").textContent = "";
  showState("locked", "warning");
  byId("key").focus();
}

async function poll() {
  try {
    if (!document.hidden) {
      const status = await (await ask("status")).json();
      const models = (await (await ask("v1/models")).json()).data;
      drawFleet(status, models);
      offerModels(models);
      byId("key-form").hidden = true;
      byId("main").hidden = false;
      const otherwise = status.draining ? "draining" : "not ready";
      showState(status.ready ? "ready" : otherwise, status.ready ? "good" : "warning");
    }
  } catch (error) {
    if (error.status === 401) return askForKey(sessionStorage.getItem("key") ? error.message : "");
    showState(error.status ? error.message : "unreachable", "bad");
  }
  setTimeout(poll, POLL_MS);
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[ -~]+$/.test(key)) return askForKey("A key is printable ASCII.");
  sessionStorage.setItem("key", key);
  poll();
});

startChat(ask);
poll();
