// Which messages go to the model, and how many of the oldest must go for the rest to fit its context.

import { fetchJson } from "./api.js";
import { formatCount } from "./dom.js";
import { toServed } from "./panel.js";

// The share of the context that dropping turns leaves for the reply.
const REPLY_SHARE = 0.25;

export const lastReply = (path) => path.findLast(({ role }) => role === "assistant");
export const skippedOn = (path) => Math.max(0, lastReply(path)?.skipped ?? 0);
export const systemOn = (path) => path.findLast(({ system }) => system !== undefined)?.system ?? "";

/** A question with no answer is sent too, since the server joins turns where a template needs that. */
export function isSent(path, index, skipped) {
  const { content, images } = path[index];
  return index >= skipped && Boolean(content || images) && path[index + 1]?.status !== "oversized";
}

function asSent({ role, content, images }) {
  if (!images) return { role, content };
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}

export function historyOf(path, system, skipped = 0) {
  const turns = path.filter((_, index) => isSent(path, index, skipped)).map(asSent);
  return system ? [{ role: "system", content: system }, ...turns] : turns;
}

async function measure(messages, signal) {
  try {
    const { count, max_model_len: context } = await fetchJson("tokenize", toServed({ messages }, signal));
    return { count, context };
  } catch (error) {
    if (error.code === "too_large") return { count: Infinity, context: 0 };
    throw error;
  }
}

/** The fewest messages to skip, in whole turns. The last question always stays. */
export async function skipToFit(path, system, skipped, signal) {
  const starts = [...path.keys()].filter((index) => index > skipped && path[index].role === "user");
  let [low, high] = [0, starts.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    const { count, context } = await measure(historyOf(path, system, starts[middle]), signal);
    if (count <= (1 - REPLY_SHARE) * context) high = middle;
    else low = middle + 1;
  }
  return starts[low] ?? skipped;
}

/** The status and the error of a reply whose prompt was too long. Dropping turns helps only if the question fits. */
export async function explainOverflow(path, system, signal) {
  const { count, context } = await measure(historyOf(path.slice(-1), system), signal);
  const limit = `the model's context of ${formatCount(context)} tokens`;
  if (count < context) return { status: "overflow", error: `This chat no longer fits ${limit}.` };
  const subject = system ? "With the system prompt, this message" : "This message";
  const size = context ? `has ${formatCount(count)} tokens, too many for ${limit}` : "is too long for the server";
  const remedy = `Shorten ${system ? "either" : "it"}, or restart the server with a larger --max-model-len.`;
  return { status: "oversized", error: `${subject} ${size}, so it is left out of the chat. ${remedy}` };
}
