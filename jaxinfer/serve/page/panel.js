// Watches the server: whether it answers, what it serves, and the live figures from its metrics.

import { askForKey, fetchJson, fetchText } from "./api.js";
import { byId, element, formatCount } from "./dom.js";
import { drawMeasured, drawMemory } from "./memory.js";
import { notify } from "./notices.js";
import { tabText } from "./storage.js";

const HISTORY_SECONDS = 60;
const POLL = { seconds: 5 };
const STATES = { silent: "not answering", locked: "needs its key" };
const FIGURES = ["speed", "cache", "running", "waiting", "hits"];

/** The `model` as last heard: its `context`, and whether it `takesImages`, `isAdapter` or `mayBeLoading`. */
export const served = {};
const choice = tabText("model");
const speeds = Array(HISTORY_SECONDS).fill(0);

/** The options of a call to the model that is picked. A plain server needs no name. */
export function toServed(body, signal) {
  const { model, mayBeLoading, isAdapter } = served;
  return { body: mayBeLoading || isAdapter ? { ...body, model } : body, signal, mayBeLoading };
}

/** Only a server of several models says what each is for. Other names of one model are left out. */
function showModels(listed, onServed) {
  const isOwnName = ({ id, root, task }, index) => (root ? task === "generate" && id === root : index === 0);
  const chatting = listed.filter((model, index) => model.parent || isOwnName(model, index));
  const show = (name) => {
    const picked = chatting.find(({ id }) => id === name) ?? chatting[0] ?? listed[0];
    const { id, max_model_len: context, state, parent, takes_images: takesImages } = picked;
    Object.assign(served, { model: id, context, mayBeLoading: state !== undefined, isAdapter: !!parent, takesImages });
    byId("model").title = id;
    byId("context").textContent = `${formatCount(context)}-token context`;
  };
  show(choice.get());
  const options = chatting.map(({ id }) => element("option", { value: id, selected: id === served.model }, id));
  const picker = element("select", { ariaLabel: "Model" }, ...options);
  picker.onchange = () => {
    choice.set(picker.value);
    show(picker.value);
    onServed();
  };
  byId("model").replaceChildren(options.length > 1 ? picker : served.model);
}

async function showPlan(onServed) {
  const [models, plan] = await Promise.all(["v1/models", "plan"].map((path) => fetchJson(path, POLL)));
  showModels(models.data, onServed);
  byId("notes").replaceChildren(...plan.notes.map((note) => element("li", {}, note)));
  byId("hits").parentElement.hidden = !plan.expected_expert_hit_rate;
  drawMemory(plan);
}

async function readMetrics() {
  const text = await fetchText("metrics", POLL);
  // With several models, each loaded one has its own samples.
  const figures = { generation_tokens_total: 0, kv_cache_usage_ratio: 0, requests_running: 0, requests_waiting: 0 };
  for (const [, name, value] of text.matchAll(/^(?:jaxinfer|process)_(?:front_)?(\w+)(?:\{.*\})? (\S+)$/gm)) {
    const before = figures[name] ?? 0;
    figures[name] = name.endsWith("_ratio") ? Math.max(before, +value) : before + +value;
  }
  return { ...figures, seconds: performance.now() / 1000 };
}

function showMetrics(now, before) {
  const tokens = now.generation_tokens_total - before.generation_tokens_total;
  const speed = tokens > 0 ? tokens / (now.seconds - before.seconds) : 0;
  speeds.push(speed);
  speeds.shift();
  const top = Math.max(1, ...speeds);
  byId("history").setAttribute("points", speeds.map((value, x) => `${x},${19 - (18 * value) / top}`).join(" "));
  byId("speed").textContent = speed.toFixed(speed && speed < 10 ? 1 : 0);
  byId("cache").textContent = `${Math.ceil(100 * now.kv_cache_usage_ratio)}%`;
  byId("running").textContent = now.requests_running;
  byId("waiting").textContent = now.requests_waiting + (now.requests_awaiting_room ?? 0);
  // Of the last second in which any were picked or, until then, since the server started.
  const picked = (since) => ["hits", "misses"].map((n) => `expert_cache_${n}_total`).map((n) => now[n] - (since[n] ?? 0));
  const [hits, misses] = picked(now === before ? {} : before);
  if (hits + misses > 0) byId("hits").textContent = `${Math.round((100 * hits) / (hits + misses))}%`;
  drawMeasured(now.resident_memory_bytes);
  Object.assign(byId("state"), { textContent: "online", className: "online" });
  notify("server", null);
}

function showFailure({ code, message }) {
  for (const id of FIGURES) byId(id).textContent = "–";
  speeds.fill(0);
  byId("history").removeAttribute("points");
  drawMeasured(null);
  Object.assign(byId("state"), { textContent: STATES[code] ?? "offline", className: "offline" });
  if (code === "locked") notify("server", message, { label: "Enter the key", action: askForKey });
  else notify("server", `${message} This page keeps trying.`);
}

/** Calls `onServed` whenever it has read what is served. */
export async function watchServer(onServed) {
  let previous = null;
  for (;;) {
    try {
      const now = document.hidden ? null : await readMetrics();
      // After any gap, the server may have restarted with another model.
      if (now && !previous) await showPlan(onServed).then(onServed);
      if (now) showMetrics(now, previous ?? now);
      previous = now;
    } catch (error) {
      previous = null;
      showFailure(error);
    }
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}
