// Calls to the server that this page came from.

export class Locked extends Error {}

export const key = {
  get: () => sessionStorage.getItem("lungfish-key"),
  set: (value) => sessionStorage.setItem("lungfish-key", value),
};

async function call(route, options) {
  const headers = { "content-type": "application/json", ...(key.get() && { "x-api-key": key.get() }) };
  const response = await fetch(route, { headers, cache: "no-store", ...options });
  if (response.status === 401) throw new Locked("The server needs its API key.");
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

export const get = async (route) => (await call(route, { signal: AbortSignal.timeout(8000) })).json();

/** Yields each event of a streamed reply, and throws if the stream ends before the reply does. */
export async function* events(route, body, signal) {
  const response = await call(route, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const event = JSON.parse(line.slice(5));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}
