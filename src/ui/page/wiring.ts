import { isPattern } from "../../event/grammar.ts";
import { matcherOf } from "../../event/patterns.ts";
import type { GroupSummary } from "../../index.ts";

export interface Wire {
  pattern: string;
  group: GroupSummary;
  /** The group hears it through a wider pattern. */
  implied: boolean;
}

export interface Wiring {
  patterns: string[];
  groups: GroupSummary[];
  wires: Wire[];
}

function boundBy(groups: GroupSummary[]): string[] {
  return [...new Set(groups.flatMap(({ bindings }) => bindings))].sort();
}

/**
 * Every bound type and pattern, and the groups that hear it. `search` is taken letter for letter, as a group's name or
 * else as a type or pattern. Undefined if it is none of them.
 */
export function wiringOf(all: GroupSummary[], search: string): Wiring | undefined {
  if (search && !isPattern(search)) return undefined;
  const bound = boundBy(all);
  const named = bound.includes(search) ? undefined : all.find(({ name }) => name === search);
  const asked = search && !named;
  const candidates = asked ? [...new Set([search, ...bound.filter(matcherOf([search]))])] : bound;
  const wires = (named ? [named] : all).flatMap((group) =>
    candidates
      .filter(matcherOf(group.bindings))
      .map((pattern) => ({ pattern, group, implied: !group.bindings.includes(pattern) })),
  );
  const wired = new Set(wires.map(({ pattern }) => pattern));
  const patterns = candidates.filter((pattern) => wired.has(pattern));

  // Each group goes level with the middle of what it binds, so that few wires cross.
  const levelOf = ({ bindings }: GroupSummary): number => {
    const places = bindings.map((pattern) => patterns.indexOf(pattern)).filter((place) => place >= 0);
    return places.length > 0 ? places.reduce((a, b) => a + b) / places.length : patterns.length;
  };
  const listeners = new Set(wires.map(({ group }) => group));
  const groups = all.filter((group) => !search || group === named || listeners.has(group));
  return { patterns, groups: groups.sort((a, b) => levelOf(a) - levelOf(b)), wires };
}

/** The other types and groups whose names hold `search`, in any case. */
export function namesLike(all: GroupSummary[], search: string): string[] {
  const names = new Set([...boundBy(all), ...all.map(({ name }) => name)]);
  return [...names].filter((name) => search && name !== search && name.toLowerCase().includes(search.toLowerCase()));
}
