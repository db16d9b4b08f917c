// Opens and closes cases, and handles the keyboard. Each history entry stores the filters, and an open case has an
// entry of its own above the list's, so Back closes it.

const dialog = getById("detail"), notice = getById("notice");
let openIndex = -1;

const getLinkedName = () => new URLSearchParams(location.hash.slice(1)).get("case");
const saveFilters = (url) => history.replaceState(readFilters(), "", url);

function openCase(index) {
  if (!matching[index]) return;
  const url = `#case=${encodeURIComponent(matching[index].case)}`;
  if (dialog.open) saveFilters(url);
  else history.pushState(readFilters(), "", url);
  showCase(index);
}

function showCase(index) {
  const item = matching[(openIndex = index)], body = getById("detail-body");
  notice.hidden = true;
  getById("detail-name").textContent = escapeText(item.case);
  getById("detail-change").replaceChildren(renderBadge(item.change));
  body.replaceChildren(...renderDetail(item).filter(Boolean));
  if (!dialog.open) {
    dialog.showModal();
    body.focus();
  }
  body.scrollTop = 0;
}

/** Show the filters and the case of the current history entry. Filters that hide that case are cleared. */
function restoreEntry() {
  if (history.state && isDifferent(history.state, readFilters())) setFilters(history.state);
  const name = getLinkedName(), item = cases.find((candidate) => candidate.case === name);
  if (item && !matching.includes(item)) setFilters({});
  saveFilters();
  if (item) return showCase(matching.indexOf(item));
  dialog.close();
  notice.hidden = name === null;
  if (notice.hidden) return;
  notice.textContent = escapeText(`This report has no case named “${name}”.`);
  notice.scrollIntoView({ block: "center" });
}

function handleClose() {
  if (dialog.open) return;
  if (getLinkedName() === matching[openIndex]?.case) history.back();
  if (!document.activeElement.matches("a")) focusRow(openIndex);
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const row = event.target.closest("#rows li");
  const arrows = row ? { ArrowDown: 1, ArrowUp: -1 } : {};
  const move = { j: 1, k: -1, ...arrows }[event.key];
  if (event.target.matches("[type=search], select")) {
    if (!(event.target.type === "search" && ["Enter", "ArrowDown", "Escape"].includes(event.key))) return;
    event.target.blur();
    focusRow(0);
  } else if (move && dialog.open) openCase(openIndex + move);
  else if (move) focusRow(row ? [...rows.children].indexOf(row) + move : 0);
  else if (event.key === "/" && !dialog.open) filters.elements.search.focus();
  else return;
  event.preventDefault();
}

filters.addEventListener("input", () => {
  applyFilters();
  saveFilters();
});
filters.addEventListener("submit", (event) => event.preventDefault());
getById("more").addEventListener("click", () => {
  const first = rows.children.length;
  renderRows(first + NEXT_PAGE_SIZE);
  focusRow(first);
});
getById("previous").addEventListener("click", () => openCase(openIndex - 1));
getById("next").addEventListener("click", () => openCase(openIndex + 1));
getById("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
dialog.addEventListener("close", handleClose);
for (const link of document.querySelectorAll("[data-filter]")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    setFilters({ [link.dataset.filter]: link.dataset.value });
    history.pushState(readFilters(), "", link.href);
    getById("cases").scrollIntoView();
  });
}
document.addEventListener("keydown", handleKey);
addEventListener("popstate", restoreEntry);

if (getLinkedName() !== null && !history.state) {
  const url = location.href;
  saveFilters(url.split("#")[0]);
  history.pushState(null, "", url);
}
applyFilters();
restoreEntry();
