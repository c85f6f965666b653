// Draws /status.

import { $, count, duration, element, plural, setChildren, setText, size } from "./dom.js";
import { ratePlot } from "./plot.js";

const MEMORY = { weights: "Weights", live: "Live state", cache: "Cache", transient: "Transient", free: "Free" };
const TONES = { decode: "good", prefill: "busy", queued: "warn" };
const SHOWN_REQUESTS = 12;
const FROM_SCHEDULER = ["models", "cache", "actors-note", "memory-note", "memory-bar", "memory", "requests-note", "requests"];
const FROM_FRONT = ["actors", "first-token", "inter-token"];

const plotGeneration = ratePlot($("generation"));
const plotPrefill = ratePlot($("prefill"));

export function showState(text, tone) {
  setText($("state"), text);
  $("state").className = `pill ${tone}`;
}

export function showNoAnswer() {
  showState("No answer", "bad");
  clear([...FROM_SCHEDULER, ...FROM_FRONT]);
}

function clear(ids) {
  for (const id of ids) $(id).replaceChildren();
  plotGeneration(null);
  plotPrefill(null);
}

export function show(status) {
  showState(...(status.serving ? ["Serving", "good"] : [status.draining ? "Stopping" : "Waiting for an actor", "warn"]));
  setChildren($("actors"), status.actors.map(actorRow));
  showLatency($("first-token"), status.latency.first_token, "to first token");
  showLatency($("inter-token"), status.latency.inter_token, "between tokens");
  if (!status.counters) return clear(FROM_SCHEDULER); // The scheduler's part is missing while it restarts.

  const { counters, cache } = status;
  plotGeneration(counters.generated_tokens);
  plotPrefill(counters.prefill_tokens);
  setChildren($("models"), status.models.map(modelLine));
  setChildren($("cache"), [tier("RAM", cache.ram), tier("Disk", cache.disk)]);
  setText($("actors-note"), `${plural(counters.resumed_streams, "stream")} resumed`);
  showMemory(status.memory);
  showRequests(status);
}

function showLatency(node, { p50 }, words) {
  setText(node, p50 === null ? "" : `median ${duration(p50)} ${words}`);
}

function modelLine(model) {
  const facts = model.state === "ready" ? [model.device, `${count(model.context)} tokens of context`] : [model.failure ?? model.state];
  if (model.drafter) facts.push(`drafted by ${model.drafter} and prompt lookup`);
  if (model.drafted_tokens) facts.push(`${Math.round(100 * model.acceptance)}% of ${plural(model.drafted_tokens, "drafted token")} accepted`);
  const line = element("li", element("b", model.name), element("span.note", facts.join(" · ")));
  line.title = model.compute_path ?? "";
  return line;
}

function actorRow(actor) {
  const [state, tone] = actor.ready ? ["up", "good"] : actor.pid ? ["starting", "warn"] : ["down", "bad"];
  const role = element("th", actor.worker ? `${actor.role} on ${actor.worker}` : actor.role);
  role.scope = "row";
  if (actor.model) role.append(element("span.note", actor.model));
  return element(
    "tr",
    role,
    element("td", element(`span.pill.${tone}`, state)),
    element("td", actor.pid ?? "–"),
    element("td", actor.restarts ? element("span.pill.warn", actor.restarts) : "0"),
  );
}

function segment(kind, share) {
  const node = element(`span.${kind}`);
  node.style.width = `${100 * Math.max(0, share || 0)}%`;
  return node;
}

function showMemory(memory) {
  const uses = Object.keys(MEMORY);
  setText($("memory-note"), `${size(memory.ceiling - memory.free)} of ${size(memory.ceiling)}`);
  setChildren($("memory-bar"), uses.slice(0, -1).map((use) => segment(use, memory[use] / memory.ceiling)));
  setChildren($("memory"), uses.map((use) => element(`div.${use}`, element("dt", MEMORY[use]), element("dd", size(memory[use])))));
}

function showRequests({ requests, running, queued, refusals, counters }) {
  const refused = Object.values(refusals).reduce((sum, number) => sum + number, 0);
  const totals = [`${running} running`, `${queued} queued`, `${count(refused)} refused`, plural(counters.preemptions, "preemption")];
  setText($("requests-note"), totals.join(" · "));
  const runningFirst = requests.toSorted((a, b) => (a.state === "queued") - (b.state === "queued"));
  const rows = runningFirst.slice(0, SHOWN_REQUESTS).map(requestRow);
  if (requests.length > SHOWN_REQUESTS) rows.push(element("li.note", `and ${requests.length - SHOWN_REQUESTS} more`));
  setChildren($("requests"), rows.length ? rows : [element("li.note", "Nothing is running.")]);
}

function requestRow(request) {
  const prompt = request.prompt_tokens;
  const done = Math.min(prompt, request.computed_tokens);
  const cached = Math.min(done, request.cached_tokens);
  const progress = request.state === "decode" ? `${count(prompt)} in, ${count(request.reply_tokens)} out` : `${count(done)} of ${count(prompt)} in`;
  const bar = element("div.bar", segment("cache", cached / prompt), segment("computed", (done - cached) / prompt));
  Object.assign(bar, { role: "progressbar", ariaLabel: "Prefill", ariaValueNow: Math.round((100 * done) / prompt) });
  const id = element("code", request.id);
  id.title = `${request.id} on ${request.model}`;
  return element(
    "li",
    element(`span.pill.${TONES[request.state]}`, request.state),
    id,
    bar,
    element("span.note", cached ? `${progress}, ${count(cached)} cached` : progress),
  );
}

function tier(name, { limit, bytes, hit_rate, hit_tokens }) {
  const held = limit ? `${size(bytes)} of ${size(limit)}` : size(bytes);
  return element(
    "div",
    element("p.spread", name, element("span.figure", limit === 0 ? "off" : `${Math.round(100 * hit_rate)}%`)),
    element("div.bar", segment("cache", hit_rate)),
    element("p.spread.note", element("span", `${plural(hit_tokens, "token")} reused`), element("span", held)),
  );
}
