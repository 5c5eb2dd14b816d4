// The header, the error message, and the explanations of what is unavailable.

import { createNotice, createTag, createText, getElement, setChildren } from "./dom.js";
import { state, subscribe, subscribeToStudy, updateState } from "./store.js";

const JOB_LABELS = { load: "Loading the source", refit: "Refitting", save: "Saving" };

export function initializeNotices() {
  getElement("dismiss-error").onclick = () => updateState({ error: "" });
  subscribe(["error"], () => {
    getElement("error").hidden = !state.error;
    getElement("error-text").textContent = state.error;
  });
  subscribe(["cohort", "studyIndex", "grid", "session"], renderHeader);
  subscribeToStudy(["session"], () => {
    const { warning, job } = state.session;
    const error = job.name === "load" && job.error;
    setChildren(getElement("notices"), warning && createNotice("doubtful", warning), error && createNotice("failed", error));
  });
}

/** Return why `feature`, which needs the source series, is unavailable; or null if it is available. */
export function explainMissingSource(feature) {
  const { form, has_source_path, job } = state.session;
  if (form) return null;
  if (!has_source_path) return createText("empty", `${feature} need the source series. Start kinfit view with --source.`);
  return createText("empty", job.is_running ? "Loading the source series…" : `${feature} need the source series, which did not load.`);
}

function renderHeader() {
  const title = state.cohort?.studies[state.studyIndex].title ?? "";
  const session = state.grid && state.session;
  const { model, aif } = session?.results.stored ?? {};
  document.title = `${title} – kinfit`;
  getElement("title").textContent = title;
  getElement("subtitle").textContent = session ? [model && `${model} model`, `${aif.kind} AIF`, state.grid.shape.join(" × ")].filter(Boolean).join(" · ") : "";
  setChildren(getElement("verdict"), aif?.verdict && createTag(aif.verdict.level, `AIF ${aif.verdict.level}`));
  const job = session?.job;
  getElement("job").hidden = !job?.is_running;
  if (!job?.is_running) return;
  getElement("job-text").textContent = [JOB_LABELS[job.name], job.stage].filter(Boolean).join(" · ");
  if (job.fraction > 0 && job.fraction < 1) getElement("job-progress").value = job.fraction;
  else getElement("job-progress").removeAttribute("value");
}
