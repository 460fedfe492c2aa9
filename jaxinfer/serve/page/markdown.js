// Markdown to DOM nodes. Nothing is ever parsed as HTML, so whatever a model writes stays text.

const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}(?:-{3,}|\*{3,}|_{3,})\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]|#])/,
    /(?<ticks>`{1,2})(?<code>.{1,999}?)\k<ticks>/,
    /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,999}?)(?<!\s)\k<mark>(?![\w*])/,
    /\[(?<label>[^[\]]{1,999})\]\((?<url>https?:\/\/[^\s()]+)\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const MAX_DEPTH = 12;

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function renderMarkdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [lines.join("\n")];
  const nodes = [];
  let at = 0;
  const take = (belongs) => {
    const start = at++;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      const code = take((next) => !next.trim().startsWith(match[1])).slice(1);
      at++;
      nodes.push(element("pre", {}, element("code", {}, code.join("\n"))));
    } else if ((match = HEADING.exec(line))) {
      at++;
      nodes.push(element(`h${Math.min(match[1].length + 2, 6)}`, {}, ...inline(match[2])));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(element("hr"));
    } else if (QUOTE.test(line)) {
      const quoted = take((next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, ...blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      const isSibling = (next) => ITEM.test(next) && !ITEM.exec(next)[2] === !match[2];
      const listed = take((next) => !next.trim() || next.startsWith(`${match[1]}  `) || isSibling(next));
      nodes.push(list(listed, match, depth));
    } else if (startsTable()) {
      nodes.push(table(take((next) => next.includes("|"))));
    } else {
      const paragraph = take((next) => next.trim() && !startsBlock(next) && !startsTable());
      nodes.push(element("p", {}, ...inline(paragraph.join("\n"))));
    }
  }
  return nodes;
}

function list(lines, [marker, indent, number], depth) {
  const items = [];
  const continuation = new RegExp(`^ {0,${marker.length}}`);
  for (const line of lines) {
    const item = ITEM.exec(line);
    if (item && item[1].length < indent.length + 2) items.push([line.slice(item[0].length)]);
    else items.at(-1).push(line.replace(continuation, ""));
  }
  const children = items.map((item) => element("li", {}, ...blocks(item, depth + 1)));
  return number ? element("ol", { start: Number(number) }, ...children) : element("ul", {}, ...children);
}

function table([head, , ...body]) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const row = (line, tag) => element("tr", {}, ...cells(line).map((cell) => element(tag, {}, ...inline(cell.trim()))));
  return element("table", {}, row(head, "th"), ...body.map((line) => row(line, "td")));
}

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match.groups));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ escaped, code, label, url, ...styles }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (url) return element("a", { href: url, target: "_blank", rel: "noopener noreferrer" }, ...inline(label));
  const tag = ["strong", "del", "em"].find((name) => styles[name]);
  return element(tag, {}, ...inline(styles[tag]));
}
