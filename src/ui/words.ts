// What the page and the command both say. It runs in a browser too.

import type { InstanceReport, KeyInGroup, StuckKey } from "../index.ts";

/** The page and the terminal each have their own way with numbers. */
export interface Formats {
  plural(amount: number, noun: string): string;
  duration(ms: number): string;
}

type Standing = Omit<KeyInGroup, "letters" | "saga"> & { letters: { parked: boolean }[]; saga?: unknown };

export const STATE_LABELS: Record<KeyInGroup["state"], string> = {
  running: "Running",
  retrying: "Retrying",
  "waiting-for-version": "Waiting for a version",
  held: "Held back",
  parked: "Parked",
  waiting: "In the backlog",
  idle: "Not running",
  unknown: "Not known",
};

/** The ids of one process differ only at their ends. */
export function shortId(id: string): string {
  return id.length > 8 ? id.slice(0, 4) + id.slice(-3) : id;
}

export function instanceLabel({
  service,
  host,
  pid,
  id,
}: Pick<InstanceReport, "service" | "host" | "pid" | "id">): string {
  return `${service} · ${host} · pid ${pid} · ${shortId(id)}`;
}

/** Whether the group has anything of the key's to show. */
export function hasKey({ state, dead, saga }: Standing): boolean {
  return state !== "idle" || dead > 0 || saga !== undefined;
}

function whyStuck(stuck: StuckKey, now: number, { plural, duration }: Formats): string {
  const { type, state, since, attempts, error, nextTry, version, missingVersion } = stuck;
  const lasted = duration(now - Date.parse(since));
  if (state === "waiting-for-version")
    return `Version ${version} of ${type} has waited ${lasted} for version ${missingVersion}.`;
  if (state === "running") return `The handler of ${type} has not returned for ${lasted}.`;
  const wait = Date.parse(nextTry ?? "") - now;
  const next = wait >= 500 ? `in ${duration(wait)}` : "due";
  return `${type} has had ${plural(attempts, "failed attempt")} in ${lasted}, and the next is ${next}: ${error}`;
}

/** One sentence on why the key is in its state. */
export function whyInState(
  { state, stuck, at, attempts, instance, letters }: Standing,
  formats: Formats,
): string | undefined {
  if (stuck) return whyStuck(stuck, Date.parse(at), formats);
  const failures = formats.plural(attempts, "failed attempt");
  const sentences = {
    running: instance
      ? `A handler is at work on it${attempts > 0 ? `, after ${failures}` : ""}.`
      : "An instance that is stopping has not finished it, and the key waits for that.",
    retrying: `It has had ${failures}. Its instance gives the errors of its 20 longest-stuck keys only.`,
    "waiting-for-version": "An earlier version has not arrived.",
    held: "It waits for a breaker, a rate limit or a batch, or after a crash.",
    parked: letters.some(({ parked }) => parked)
      ? "It runs nothing until its dead letter is replayed or dropped."
      : "Its letter is gone. It goes on when an instance reads the replay or drop.",
    waiting: instance ? "Its turn has not come." : "No instance has its partition.",
    idle: undefined,
    unknown: "Its instance holds more keys back than it reports, so it may be retrying.",
  };
  return sentences[state];
}

export function whatWaits({ state, waiting, isComplete }: Standing, { plural }: Formats): string {
  const where = ["waiting", "idle", "unknown"].includes(state) ? "waiting" : "behind it";
  return `${plural(waiting, "event")} ${where}${isComplete ? "" : ", and any in the part of the backlog that was not read"}`;
}

/** For the groups that have nothing of the key's. */
export function whereAbsent(groups: readonly Standing[]): string[] {
  const namesOf = (isComplete: boolean): string =>
    groups.flatMap((each) => (each.isComplete === isComplete ? each.group : [])).join(", ");
  const [clear, unread] = [namesOf(true), namesOf(false)];
  return [
    clear && `Nothing of it waits in: ${clear}.`,
    unread &&
      `Not running or parked, but perhaps waiting for its turn or a retry, in a backlog that was not read: ${unread}.`,
  ].filter(Boolean);
}

export function whySagasUnread(groups: readonly Standing[]): string | undefined {
  const problem = groups.find(({ storeProblem }) => storeProblem)?.storeProblem;
  return problem && `Saga states could not be read. ${problem}`;
}
