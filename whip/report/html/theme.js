// Applies the saved colour scheme before the first paint, and toggles it.

const THEME_KEY = "whip-theme", rootData = document.documentElement.dataset;

/** Call `action` with `localStorage`, which throws in a sandboxed frame such as a CI artifact viewer. */
function useStorage(action) {
  try {
    action(localStorage);
  } catch {}
}

useStorage((storage) => (rootData.theme = storage.getItem(THEME_KEY) ?? ""));
document.addEventListener("click", (event) => {
  if (event.target.id !== "theme") return;
  const isDark = rootData.theme ? rootData.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  rootData.theme = isDark ? "light" : "dark";
  useStorage((storage) => storage.setItem(THEME_KEY, rootData.theme));
});
