// Talks to the server through its public API. Paths are relative, so the page works under a proxy's prefix.

export const credentials = { key: "" };

async function call(path, { headers = {}, key = credentials.key, ...options }) {
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? body?.error ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, code: body?.error?.code });
}

export const get = async (path, key) => (await call(path, { key })).json();
export const props = (model = "") => get(`props?model=${encodeURIComponent(model)}`);

export async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  return (await call(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

// A 503 has a body too, which says whether the server is loading or draining. Null: no answer.
export const health = () =>
  fetch("health", { signal: AbortSignal.timeout(10_000) }).then((response) => response.json()).catch(() => null);

// Yields the chunks of a chat completion, and throws unless the stream ends as it should.
export async function* complete(request, conversation, signal) {
  const streaming = { stream: true, return_progress: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Conversation-Id": conversation },
    body: JSON.stringify({ ...request, ...streaming }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", done = false; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined && done) return;
    if (value === undefined) throw new Error("The connection was lost before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if ((done = data === "[DONE]")) continue;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
