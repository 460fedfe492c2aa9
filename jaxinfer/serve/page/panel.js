// The side panel: the memory plan, and live figures from the server's metrics.

import { call } from "./api.js";
import { element } from "./markdown.js";

const HISTORY_SECONDS = 60;
const byId = (id) => document.getElementById(id);

function formatBytes(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.ceil(bytes / 2 ** 20)} MiB`;
}

function memoryBar(name, { budget_bytes: budget, total_bytes: total }, parts) {
  const shown = parts.filter(([, , bytes]) => bytes > 0);
  const segments = shown.map(([kind, , bytes]) => {
    const segment = element("i", { className: kind });
    segment.style.width = `${(100 * bytes) / Math.max(budget ?? 0, total)}%`;
    return segment;
  });
  const keys = shown.map(([kind, label, bytes]) =>
    element("span", {}, element("i", { className: kind }), `${label} ${formatBytes(bytes)}`),
  );
  const amount = formatBytes(total) + (budget ? ` of ${formatBytes(budget)}` : "");
  return element(
    "figure",
    {},
    element("figcaption", {}, element("b", {}, name), amount),
    element("div", { className: "bar" }, ...segments),
    element("div", { className: "keys" }, ...keys),
  );
}

async function showPlan() {
  const [models, plan] = await Promise.all(["v1/models", "plan"].map(async (path) => (await call(path)).json()));
  const { devices, host, disk } = plan;
  const cacheBytes = (device) => device.kv_cache_bytes + device.state_bytes;
  const diskBytes = disk.weights_bytes + disk.checkpoint_bytes + disk.table_bytes;
  const bars = devices.map((device) =>
    memoryBar(device.name, device, [
      ["weights", "Weights", device.weights_bytes],
      ["cache", "KV cache", cacheBytes(device)],
      ["workspace", "Workspace", device.workspace_bytes],
      ["other", "Other", device.total_bytes - device.weights_bytes - cacheBytes(device) - device.workspace_bytes],
    ]),
  );
  bars.push(
    memoryBar("Host, whole process", host, [
      ["weights", "Offloaded weights", host.weights_bytes],
      ["other", host.weights_bytes ? "Other" : "Peak", host.total_bytes - host.weights_bytes],
    ]),
  );
  if (diskBytes) {
    bars.push(memoryBar("Disk", { total_bytes: diskBytes }, [["weights", "Weights", diskBytes]]));
  }
  byId("model").textContent = models.data[0].id;
  byId("context").textContent = `${plan.max_model_len.toLocaleString("en")}-token context`;
  byId("memory").replaceChildren(...bars);
  byId("notes").replaceChildren(...plan.notes.map((note) => element("li", {}, note)));
}

async function readMetrics() {
  const text = await (await call("metrics")).text();
  const samples = [...text.matchAll(/^jaxinfer_(\w+) (\S+)$/gm)].map(([, name, value]) => [name, Number(value)]);
  return { ...Object.fromEntries(samples), seconds: performance.now() / 1000 };
}

const speeds = Array(HISTORY_SECONDS).fill(0);

function showMetrics(now, before) {
  const tokens = now.generation_tokens_total - before.generation_tokens_total;
  const speed = tokens > 0 ? tokens / (now.seconds - before.seconds) : 0;
  speeds.push(speed);
  speeds.shift();
  const top = Math.max(1, ...speeds);
  byId("history").setAttribute("points", speeds.map((value, x) => `${x},${19 - (18 * value) / top}`).join(" "));
  byId("speed").value = speed.toFixed(speed && speed < 10 ? 1 : 0);
  byId("cache").value = `${Math.ceil(100 * now.kv_cache_usage_ratio)}%`;
  byId("running").value = now.requests_running;
  byId("waiting").value = now.requests_waiting;
}

let previous = null;
for (;;) {
  try {
    if (!document.hidden) {
      if (!previous) await showPlan(); // also after a restart, which may have changed the model
      const now = await readMetrics();
      showMetrics(now, previous ?? now);
      previous = now;
    }
  } catch {
    previous = null;
  }
  Object.assign(byId("state"), { textContent: previous ? "online" : "offline", className: previous ? "online" : "" });
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
