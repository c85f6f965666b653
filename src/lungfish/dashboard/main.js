// Polls the server, and asks for the key when the server does.

import { listModels } from "./chat.js";
import { showSnippet } from "./connect.js";
import { $, setText } from "./dom.js";
import { show, showState } from "./panels.js";
import { Locked, get, key } from "./server.js";

const THEMES = ["auto", "light", "dark"];
const POLLS_PER_MODEL_LIST = 10;
const main = document.querySelector("main");

async function poll(number = 0) {
  try {
    if (number % POLLS_PER_MODEL_LIST === 0) await listModels();
    if (number === 0 || !document.hidden) show(await get("status"));
    showSnippet();
    const unlocked = !$("unlock").hidden;
    $("unlock").hidden = true;
    main.hidden = false;
    main.classList.remove("stale");
    if (unlocked) $("prompt").focus();
    number += 1;
  } catch (error) {
    if (error instanceof Locked) return askForKey();
    showState("No answer", "bad");
    main.classList.add("stale");
    number = 0;
  }
  setTimeout(poll, 1000, number);
}

function askForKey() {
  showState("Locked", "warn");
  main.hidden = true;
  $("unlock").hidden = false;
  setText($("key-error"), key.get() ? "The server refused that key." : "");
  $("key").select();
  $("key").focus();
  $("unlock").addEventListener("submit", tryKey, { once: true });
}

function tryKey() {
  key.set($("key").value.trim().replace(/[^ -~]/g, "?")); // Only ASCII can go in a header, and only ASCII is a key.
  poll();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("lungfish-theme", theme);
  setText($("theme"), `Theme: ${theme}`);
}

$("unlock").addEventListener("submit", (event) => event.preventDefault());
$("theme").addEventListener("click", () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
});
setTheme(localStorage.getItem("lungfish-theme") ?? "auto");
poll();
