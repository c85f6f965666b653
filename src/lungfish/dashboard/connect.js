// How to point each client at this server. The key itself is never shown.

import { $, element, setText } from "./dom.js";
import { key } from "./server.js";

const shell = (text) => (/^[\w./:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
const python = JSON.stringify;
const pythonKey = () => (key.get() ? 'os.environ["LUNGFISH_API_KEY"]' : '"none"');
const imports = (sdk) => (key.get() ? `import os, ${sdk}` : `import ${sdk}`);
const HELLO = '[{"role": "user", "content": "Hello"}]';

const launch = (client) => (url, model) => {
  const words = ["lungfish", "launch", client, ...(model ? ["--model", model] : []), "--url", url];
  return `${key.get() ? "# With LUNGFISH_API_KEY set:\n" : ""}${words.map(shell).join(" ")}`;
};

const SNIPPETS = {
  "Claude Code": launch("claude"),
  Codex: launch("codex"),
  opencode: launch("opencode"),
  "Anthropic SDK": (url, model) => `${imports("anthropic")}

client = anthropic.Anthropic(base_url=${python(url)}, api_key=${pythonKey()})
reply = client.messages.create(
    model=${python(model)}, max_tokens=1024, messages=${HELLO}
)
print(reply.content[-1].text)`,
  "OpenAI SDK": (url, model) => `${imports("openai")}

client = openai.OpenAI(base_url=${python(`${url}/v1`)}, api_key=${pythonKey()})
reply = client.chat.completions.create(
    model=${python(model)}, messages=${HELLO}
)
print(reply.choices[0].message.content)`,
  curl: (url, model) =>
    [
      `curl ${shell(`${url}/v1/chat/completions`)}`,
      ...(key.get() ? ['-H "x-api-key: $LUNGFISH_API_KEY"'] : []),
      "-H 'content-type: application/json'",
      `-d ${shell(`{"model": ${JSON.stringify(model)}, "messages": ${HELLO}}`)}`,
    ].join(" \\\n  "),
};

export function showSnippet() {
  const url = new URL(".", location.href).href.slice(0, -1);
  setText($("snippet"), SNIPPETS[$("clients").querySelector(":checked").value](url, $("chat-model").value));
}

for (const [index, name] of Object.keys(SNIPPETS).entries()) {
  const choice = Object.assign(element("input"), { type: "radio", name: "client", value: name, checked: index === 0 });
  $("clients").append(element("label", choice, name));
}
$("clients").addEventListener("change", showSnippet);
$("chat-model").addEventListener("change", showSnippet);

$("copy").addEventListener("click", async () => {
  try {
    await navigator.clipboard.writeText($("snippet").textContent);
    setText($("copy"), "Copied");
    setTimeout(() => setText($("copy"), "Copy"), 1500);
  } catch {
    getSelection().selectAllChildren($("snippet")); // There is no clipboard over plain HTTP from another machine.
  }
});
