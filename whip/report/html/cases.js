// The list of cases and its filters. Rows are rendered one page at a time.

const FIRST_PAGE_SIZE = 20, NEXT_PAGE_SIZE = 200, SNIPPET_LENGTH = 160;
const filters = getById("filters"), rows = getById("rows");
let matching = cases;

/** Return `text` without differences of case, Unicode form and quotation mark style. */
const normalizeText = (text) => text.normalize("NFKC").toLowerCase().replace(/[‘’ʼ]/g, "'").replace(/[“”„]/g, '"');
const readFilters = () => Object.fromEntries(new FormData(filters));
const hasChange = (item, change) => !change || (change === "regressed" ? item.is_regression : item.change === change);

function buildSearchText(item) {
  const both = [item.old, item.new];
  const reasons = both.flatMap((side) => [side, ...Object.values(side.readings ?? {})]).map((source) => source.reason);
  const values = [item.input, item.expected, item.old.result, item.new.result].flatMap((v) => [...getLeaves(v).values()]);
  const stepTexts = [...new Set(both.flatMap((side) => side.steps ?? []))].flatMap((n) => [steps[n].text, steps[n].value]);
  return normalizeText([item.case, ...item.tags, ...values.map(formatValue), ...reasons, ...stepTexts].join("\n"));
}

function hasOutcome(item, outcome) {
  if (outcome === "differs") return isDifferent(item.old.result, item.new.result);
  return outcome === "critical" ? item.critical : item.new.mark === outcome;
}

/** Render the cases that pass the filters. Each chip counts the cases that choosing it would show. */
function applyFilters() {
  const { change, search, outcome, group } = readFilters();
  const words = normalizeText(search).split(/\s+/).filter(Boolean);
  const candidates = cases.filter(
    (item) =>
      (!outcome || hasOutcome(item, outcome)) &&
      (!group || item.groups.includes(group)) &&
      words.every((word) => (item.searchText ??= buildSearchText(item)).includes(word)),
  );
  for (const chip of filters.elements.change) {
    chip.nextElementSibling.textContent = candidates.filter((item) => hasChange(item, chip.value)).length.toLocaleString("en");
  }
  matching = candidates.filter((item) => hasChange(item, change));
  rows.replaceChildren();
  renderRows(FIRST_PAGE_SIZE);
}

/** Reset the filters, set those named in `values`, and apply them. */
function setFilters(values) {
  filters.reset();
  for (const [name, value] of Object.entries(values)) filters.elements[name].value = value;
  applyFilters();
}

function renderRows(count) {
  const from = rows.children.length;
  rows.append(...matching.slice(from, count).map((item, n) => renderRow(item, from + n)));
  const [drawn, total] = [rows.children.length, matching.length].map((n) => n.toLocaleString("en"));
  const noun = matching.length === 1 ? "case" : "cases";
  getById("shown").textContent = !matching.length ? "No case matches." : `${drawn === total ? "" : `${drawn} of `}${total} ${noun}`;
  getById("more").hidden = drawn === total;
}

/** Render the first changed result field of `item`, starting near the first differing character. */
function summarizeChange(item) {
  if (item.withheld) return createNode("span.muted", "sealed");
  if (item.new.status !== "completed") return createNode("span.muted", item.new.reason || item.new.status);
  const [old, next] = [getLeaves(item.old.result), getLeaves(item.new.result)];
  const paths = [...new Set([...old.keys(), ...next.keys()])].filter((path) => isDifferent(old.get(path), next.get(path)));
  if (!paths.length) return createNode("span.muted", item.note || "same result");
  const texts = formatPair(old.get(paths[0]), next.get(paths[0]));
  let prefixLength = 0;
  while (prefixLength < texts[0].length && texts[0][prefixLength] === texts[1][prefixLength]) prefixLength++;
  const from = prefixLength > 16 ? texts[0].lastIndexOf(" ", prefixLength - 1) + 1 : 0;
  const [was, is] = texts.map((text) => (from ? "…" : "") + (text.slice(from, from + SNIPPET_LENGTH) || "none"));
  const more = paths.length > 1 && createNode("span.muted", `+${paths.length - 1}`);
  const label = paths[0] && createNode("span.muted", paths[0]);
  return [label, createNode("del", was), createNode("span.muted", "→"), createNode("ins", is), more];
}

function renderRow(item, index) {
  const button = createNode(
    "button.case",
    createNode("span.change", renderBadge(item.change)),
    createNode("span.name", createNode("b", item.case), createNode("span.muted", findLongestText(item.input).slice(0, SNIPPET_LENGTH))),
    createNode("span.summary", summarizeChange(item)),
    createNode("span.marks", renderMark(item.old), createNode("span.muted", "→"), renderMark(item.new)),
  );
  button.addEventListener("click", () => openCase(index));
  return createNode("li", button);
}

function focusRow(index) {
  if (index >= rows.children.length) renderRows(index + 1);
  rows.children[index]?.firstChild.focus();
}
