// Calls to the server that this page came from.

/** `code` is the API's, such as `invalid_api_key`. */
class Refusal extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

// A browser's own words for these, such as "Failed to fetch", tell a user nothing.
const noAnswer = () => Promise.reject(new Error("The server does not answer. Check that it is running."));
const cutOff = () => Promise.reject(new Error("The connection closed before the reply ended."));

export const key = {
  get: () => sessionStorage.getItem("lungfish-key"),
  set: (value) => sessionStorage.setItem("lungfish-key", value),
};

async function call(route, options) {
  const headers = { "content-type": "application/json", "lungfish-client": "dashboard", ...(key.get() && { "x-api-key": key.get() }) };
  const response = await fetch(route, { headers, cache: "no-store", ...options }).catch(noAnswer);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ? body.error : { message: `The server answered ${response.status}.` });
}

export const get = async (route, signal = AbortSignal.timeout(8000)) => (await call(route, { signal })).json().catch(noAnswer);

/** Yields each event of a streamed reply, and throws if the stream ends before the reply does. */
export async function* events(route, body, signal) {
  const response = await call(route, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(cutOff);
  let rest = "";
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const event = JSON.parse(line.slice(5));
      if (event.error) throw new Refusal(event.error);
      yield event;
    }
  }
  await cutOff();
}
