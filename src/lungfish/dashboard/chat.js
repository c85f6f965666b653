// The chat box.

import { $, duration, element, plural, setText } from "./dom.js";
import { thumbnail } from "./pictures.js";
import { events, get } from "./server.js";
import * as tray from "./tray.js";

const TOO_LONG = ["context_length_exceeded", "request_memory_budget_exceeded"];

let history = [];
let inFlight = null;
let seeing = new Set();
let defaultModel = null;
let scrollDue = false;

/** Keeps the reader's choice until the server has another default. */
export async function listModels(signal) {
  const models = (await get("v1/models", signal)).data.filter((model) => model.task === "chat");
  const names = models.map((model) => model.id);
  const select = $("chat-model");
  if (JSON.stringify(names) !== JSON.stringify([...select.options].map((option) => option.value))) {
    const chosen = names[0] === defaultModel ? select.value : names[0];
    select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  defaultModel = names[0];
  seeing = new Set(models.filter((model) => model.input_modalities.includes("image")).map((model) => model.id));
  tellTray();
}

const sees = () => seeing.has($("chat-model").value);
const tellTray = () => tray.setBlindModel(sees() ? null : $("chat-model").value || "This server");

/** Makes a change, and follows the conversation's end unless the reader has scrolled away from it. */
function following(change) {
  // Measuring lays out the whole reply. Done for each token of a fast one, that would freeze the page.
  if (!scrollDue) {
    const turns = $("turns");
    const { scrollHeight, scrollTop, clientHeight } = turns;
    scrollDue = true;
    requestAnimationFrame(() => {
      scrollDue = false;
      if (scrollHeight - scrollTop - clientHeight < 40 && turns.scrollTop >= scrollTop) turns.scrollTop = turns.scrollHeight;
    });
  }
  change();
}

function addReply() {
  const view = { thought: element("p"), text: element("p.text") };
  view.thinking = Object.assign(element("details", element("summary", "Thinking"), view.thought), { hidden: true });
  view.turn = Object.assign(element("div.turn.assistant", view.thinking, view.text), { ariaBusy: "true" });
  $("turns").append(view.turn);
  $("turns").scrollTop = $("turns").scrollHeight;
  return view;
}

/** Streams a reply into `view`, and returns a line about it. */
async function stream(messages, view, signal) {
  await listModels(signal); // The server may have restarted since the last poll, and a request would load its old model.
  const request = { model: $("chat-model").value, messages, stream: true, stream_options: { include_usage: true } };
  const start = performance.now();
  const unseen = !sees() && messages.some((message) => Array.isArray(message.content));
  let usage, finish;
  for await (const event of events("v1/chat/completions", request, signal)) {
    const { content, reasoning_content } = event.choices?.[0]?.delta ?? {};
    usage = event.usage ?? usage;
    finish = event.choices?.[0]?.finish_reason ?? finish;
    following(() => {
      if (content) view.text.append(content);
      if (reasoning_content) view.thought.append(reasoning_content);
      view.thinking.hidden = !view.thought.hasChildNodes();
    });
  }
  const cached = usage.prompt_tokens_details?.cached_tokens;
  return [
    `${plural(usage.completion_tokens, "token")} in ${duration((performance.now() - start) / 1000)}`,
    cached && `${plural(cached, "prompt token")} cached`,
    finish === "length" && "the context is full, so press Clear to start again",
    unseen && "this model did not see the images",
  ].filter(Boolean).join(" · ");
}

function userMessage(text, pictures) {
  const images = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: images.length ? [...images, ...(text ? [{ type: "text", text }] : [])] : text };
}

function explain(error, conversation) {
  if (!TOO_LONG.includes(error.code) || !conversation.length) return error.message;
  return "The conversation is too long for this model here. Press Clear to start again. Your message stays in the box.";
}

async function ask(text, pictures) {
  const conversation = history; // Clear starts another.
  const question = userMessage(text, pictures);
  const asked = element("div.turn.user", pictures.length ? element("div.pictures", ...pictures.map(thumbnail)) : null, text);
  $("turns").append(asked);
  const view = addReply();
  inFlight = new AbortController();
  setText($("send"), "Stop");
  let footer, refused;
  try {
    footer = element("p.note", await stream([...conversation, question], view, inFlight.signal));
  } catch (error) {
    footer = inFlight.signal.aborted ? element("p.note", "Stopped") : element("p.error", explain(error, conversation));
    refused = !inFlight.signal.aborted && !view.text.hasChildNodes();
  }
  if (refused) {
    // It stays out of the history, and comes back to be changed.
    asked.classList.add("unsent");
    $("prompt").value = [text, $("prompt").value].filter(Boolean).join("\n");
    tray.putBack(pictures);
  } else {
    conversation.push(question);
  }
  if (view.text.hasChildNodes()) {
    const reasoning_content = view.thought.textContent || undefined;
    conversation.push({ role: "assistant", content: view.text.textContent, reasoning_content });
  }
  following(() => view.turn.append(footer));
  view.turn.ariaBusy = "false";
  inFlight = null;
  setText($("send"), "Send");
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("prompt").value;
  if (inFlight) {
    inFlight.abort();
  } else if ((text.trim() || !tray.isEmpty()) && !tray.holdsBack()) {
    $("prompt").value = "";
    ask(text, tray.take());
  }
});

// The button changes its meaning with each click, so the second of a double click would undo the first.
$("send").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault();
});

$("chat-model").addEventListener("change", tellTray);

$("prompt").addEventListener("keydown", (event) => {
  // Safari sends the Enter that ends a composition after it has ended, and only the key code tells.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  if (!inFlight) $("ask").requestSubmit();
});

$("clear").addEventListener("click", () => {
  inFlight?.abort();
  history = [];
  $("turns").replaceChildren();
  $("prompt").focus();
});
