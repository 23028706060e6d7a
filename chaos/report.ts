import { readFileSync } from "node:fs";
import type { Finding } from "./checker/findings.ts";
import { type Entry, HistoryReader } from "./history.ts";
import { historyIn, logIn, type Result } from "./run.ts";

const FINDINGS_SHOWN = 5;
/** Events of the key on each side of the offending one. */
const NEIGHBOURS = 3;
const LOOK_BACK = 15_000;

const count = (n: number): string => n.toLocaleString("en-US");

export function summaryOf({ checker, saboteur, duration }: Result): string {
  const { confirmed, rejected, calls, repeats, aborted, callsInCalm, replays, drops } = checker.counts;
  return [
    `${Math.round(duration / 1000)} s`,
    `${count(confirmed)} events (${count(rejected)} more rejected)`,
    `${saboteur.faults} faults`,
    `${count(calls)} calls (${count(repeats)} repeats, ${count(aborted)} aborted, ${count(callsInCalm)} in calms)`,
    `${count(replays)} replays, ${count(drops)} drops`,
    ...(checker.steps
      ? [`${count(checker.steps.counts.steps)} steps (${count(checker.steps.counts.timers)} timers)`]
      : []),
    `${checker.progress.probations.length} suspects`,
    `slowest takeover ${count(Math.max(0, ...checker.progress.takeovers))} ms`,
    `${checker.findings.length} findings`,
  ].join(", ");
}

/** The first finding of each rule in full, and the next few by name. */
export function explain(findings: readonly Finding[], folder: string): string {
  const rules = [...new Set(findings.map(({ rule }) => rule))];
  const sections = rules.map((rule) => {
    const all = findings.filter((finding) => finding.rule === rule);
    const [first, ...next] = all.slice(0, FINDINGS_SHOWN).map(({ at, message }) => `${rule} at ${at} ms: ${message}`);
    const rest = all.length > FINDINGS_SHOWN ? [`and ${all.length - FINDINGS_SHOWN} more`] : [];
    return [first, ...storyOf(all[0] as Finding, folder), ...next, ...rest].join("\n");
  });
  return sections.join("\n\n");
}

/** The key's history around the finding, with the faults of that time. */
function storyOf(finding: Finding, folder: string): string[] {
  const entries = entriesAbout(finding, folder);
  const around = entries.find(({ n }) => n === finding.step?.n)?.at ?? finding.at;
  const faults = readFileSync(logIn(folder), "utf8")
    .split("\n")
    .filter((line) => line.includes(" FAULT "))
    .map((line) => ({ at: Number.parseInt(line, 10), text: line.slice(line.indexOf(" ") + 1) }))
    .filter(({ at }) => at >= around - LOOK_BACK && at <= Math.min(finding.at, around + 2 * LOOK_BACK));
  const calls = entries.map(({ at, process, kind, flow, n }) => ({
    at,
    text: `process ${process}: ${kind} ${flow} ${n}`,
  }));
  return [...faults, ...calls].sort((a, b) => a.at - b.at).map(({ at, text }) => `${String(at).padStart(9)}  ${text}`);
}

function entriesAbout({ step, group, at }: Finding, folder: string): Entry[] {
  if (!step) return [];
  const reader = new HistoryReader(historyIn(folder));
  const entries: Entry[] = [];
  for (const entry of reader.read()) {
    const isCall = !["publish", "confirm", "reject", "undo", "rollback"].includes(entry.kind);
    if (entry.key !== step.key || (isCall && entry.group !== (group ?? 0))) continue;
    const isNeighbour = entry.flow === step.flow && Math.abs(entry.n - step.n) <= NEIGHBOURS;
    const isJustBefore = isCall && entry.flow !== "unkeyed" && entry.at <= at && entry.at > at - 500;
    if (isNeighbour || isJustBefore) entries.push(entry);
  }
  reader.close();
  return entries;
}
