// Requests to the server.

export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export class Api {
  key = "";

  async models(signal) {
    const { data } = await (await this.#request("v1/models", { signal })).json();
    return data.filter((model) => model.task === "generate");
  }

  /** Gives a function from a metric's name to its value for each model. */
  async metrics(signal) {
    const text = await (await this.#request("metrics", { signal })).text();
    return (name) =>
      [...text.matchAll(new RegExp(`^chitu_${name}\\b.* (\\S+)$`, "gm"))].map((found) => Number(found[1]));
  }

  /** Yields the chunks of a chat completion. */
  async *chat(fields, signal) {
    const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
    const response = await this.#request("v1/chat/completions", { method: "POST", body, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    const next = () => reader.read().catch(() => ({ done: true }));
    for (let rest = "", read; !(read = await next()).done; ) {
      const lines = (rest + read.value).split("\n");
      rest = lines.pop();
      for (const line of lines) {
        if (line === "data: [DONE]") return;
        if (!line.startsWith("data: ")) continue;
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new ApiError(chunk.error.message);
        yield chunk;
      }
    }
    throw new ApiError("The connection closed before the answer was complete.");
  }

  async #request(path, options) {
    const headers = { "Content-Type": "application/json" };
    // Authorization is left to a proxy's own login. A header holds bytes, and the server reads UTF-8.
    if (this.key) headers["X-Api-Key"] = String.fromCharCode(...new TextEncoder().encode(this.key));
    // fetch refuses a base that has user:password in it.
    const url = new URL(path, location.origin + location.pathname);
    const response = await fetch(url, { ...options, headers, cache: "no-store" }).catch(() => {
      throw new ApiError("The server can't be reached.");
    });
    if (response.ok) return response;
    const error = (await response.json().catch(() => null))?.error;
    throw new ApiError(error?.message ?? `The server answered ${response.status}.`, response.status, error?.code);
  }
}
