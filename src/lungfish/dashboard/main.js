// Polls the server, and asks for the key when the server does.

import { listModels } from "./chat.js";
import { showSnippet } from "./connect.js";
import { $, setText } from "./dom.js";
import { show, showNoAnswer, showState } from "./panels.js";
import { get, key } from "./server.js";

const THEMES = ["auto", "light", "dark"];
const POLLS_PER_MODEL_LIST = 10;
const main = document.querySelector("main");

let polling = null;

/** Polls with the present key until the server refuses it, or another is given. */
async function poll() {
  const mine = (polling = Symbol());
  for (let number = 0, front; polling === mine; await new Promise((resolve) => setTimeout(resolve, 1000))) {
    if (number > 0 && document.hidden) continue;
    try {
      const status = await get("status");
      const last = front;
      front = status.actors.find((actor) => actor.role === "front")?.pid; // A restart changes it.
      if (number % POLLS_PER_MODEL_LIST === 0 || front !== last) await listModels();
      if (polling === mine) showAnswer(status);
      number += 1;
    } catch (error) {
      if (polling !== mine) return;
      if (error.code === "invalid_api_key") return askForKey();
      showNoAnswer();
      setText($("problem"), `${error.message} This page keeps trying${$("unlock").hidden ? "" : " your key"}.`);
      number = 0;
    }
  }
}

function showAnswer(status) {
  show(status);
  showSnippet();
  setText($("problem"), "");
  const unlocked = !$("unlock").hidden;
  $("unlock").hidden = true;
  main.hidden = false;
  // On a narrow screen the chat is below the panels, and focusing it would scroll past them.
  if (unlocked && $("chat").offsetTop === main.offsetTop) $("prompt").focus({ preventScroll: true });
}

function askForKey() {
  showState("Locked", "warn");
  main.hidden = true;
  $("unlock").hidden = false;
  setText($("problem"), "");
  setText($("key-error"), key.get() ? "The server refused that key." : "");
  $("key").select();
  $("key").focus();
}

function tryKey(event) {
  event.preventDefault();
  key.set($("key").value.trim().replace(/[^ -~]/g, "?")); // Only ASCII can go in a header, and only ASCII is a key.
  setText($("key-error"), "");
  poll();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("lungfish-theme", theme);
  setText($("theme"), `Theme: ${theme}`);
}

$("unlock").addEventListener("submit", tryKey);
$("theme").addEventListener("click", () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
});
setTheme(localStorage.getItem("lungfish-theme") ?? "auto");
poll();
