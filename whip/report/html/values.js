// Renders values and their differences. User text is always inserted as text nodes, never as markup.

const getById = (id) => document.getElementById(id);

// Control characters and bidirectional formatting characters.
const UNSAFE_CHARACTERS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;
const MAX_CELLS = 4e6;

function escapeText(text) {
  return text.replace(UNSAFE_CHARACTERS, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** Create an element from a `name` such as "span.muted". Falsy `children` are omitted. */
function createNode(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const child of children.flat(2)) {
    if (child) node.append(typeof child === "string" ? escapeText(child) : child);
  }
  return node;
}

const renderBadge = (word) => createNode(`span.badge.${word}`, word);
const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Return the leaves of `value` as a map keyed by path. A list of scalars is one leaf. */
function getLeaves(value, path = "", leaves = new Map()) {
  const isList = Array.isArray(value);
  const parts = value && typeof value === "object" ? Object.entries(value) : [];
  if (parts.length && !(isList && value.every((item) => typeof item !== "object"))) {
    for (const [key, part] of parts) getLeaves(part, isList ? `${path}[${key}]` : path ? `${path}.${key}` : key, leaves);
  } else if (value !== undefined && (value !== null || path)) {
    leaves.set(path, value);
  }
  return leaves;
}

const findLongestText = (value) =>
  [...getLeaves(value).values()].map(formatValue).reduce((a, b) => (b.length > a.length ? b : a), "");
const isDifferent = (a, b) => JSON.stringify(a) !== JSON.stringify(b);

/** Format `old` and `next` as text, quoted if only quotes distinguish them, as with 4 and "4". */
function formatPair(old, next) {
  const texts = [old, next].map((value) => (value === undefined ? "" : formatValue(value)));
  return texts[0] === texts[1] && isDifferent(old, next) ? [old, next].map((value) => JSON.stringify(value) ?? "") : texts;
}

/** Return a flag per item of `old` and of `next`: true if it is not in their longest common subsequence. */
function findUnmatched(old, next) {
  const marks = [old.map(() => true), next.map(() => true)];
  const markMatched = (i, j) => (marks[0][i] = marks[1][j] = false);
  let start = 0, oldEnd = old.length, nextEnd = next.length;
  for (; start < oldEnd && start < nextEnd && old[start] === next[start]; start++) markMatched(start, start);
  while (oldEnd > start && nextEnd > start && old[oldEnd - 1] === next[nextEnd - 1]) markMatched(--oldEnd, --nextEnd);
  const rows = oldEnd - start, width = nextEnd - start + 1;
  if (rows * width > MAX_CELLS) return marks;
  const longest = new Uint16Array((rows + 1) * width);
  const getOffset = (i, j) => (i - start) * width + j - start;
  for (let i = oldEnd - 1; i >= start; i--) {
    for (let j = nextEnd - 1; j >= start; j--) {
      const skipping = Math.max(longest[getOffset(i + 1, j)], longest[getOffset(i, j + 1)]);
      longest[getOffset(i, j)] = old[i] === next[j] ? longest[getOffset(i + 1, j + 1)] + 1 : skipping;
    }
  }
  for (let i = start, j = start; i < oldEnd && j < nextEnd; ) {
    if (old[i] === next[j]) markMatched(i++, j++);
    else if (longest[getOffset(i + 1, j)] >= longest[getOffset(i, j + 1)]) i++;
    else j++;
  }
  return marks;
}

/** Render the texts `old` and `next`, with removed words in `del` and added words in `ins`. */
function renderWordDiff(old, next) {
  const words = [old, next].map((text) => text.match(/[\p{L}\p{M}\p{N}_]+|[^]/gu) ?? []);
  return findUnmatched(...words).map((marks, side) => {
    const runs = [];
    words[side].forEach((word, index) => {
      const changed = marks[index] || (word === " " && marks[index - 1] && marks[index + 1]) || false;
      if (runs.at(-1)?.changed === changed) runs.at(-1).text += word;
      else runs.push({ changed, text: word });
    });
    return runs.map(({ changed, text }) => (changed ? createNode(side ? "ins" : "del", text) : text));
  });
}
