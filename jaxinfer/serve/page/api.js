// Calls to the server. When it wants a key, the user is asked once and the call is made again.

const dialog = document.getElementById("key-dialog");
const keyInput = document.getElementById("key");
let asking = null;

function askForKey() {
  asking ??= new Promise((resolve) => {
    if (sessionStorage.apiKey) document.getElementById("key-hint").textContent = "That key was refused. Try again.";
    keyInput.value = "";
    dialog.onclose = () => {
      sessionStorage.apiKey = keyInput.validity.valid ? keyInput.value.trim() : "";
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

export async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.apiKey;
    const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
    }
    if (key === sessionStorage.apiKey) await askForKey();
  }
}

export async function* streamChat(request, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
