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

/** Every bound type and pattern, and the groups that hear it. `search` keeps what is wired to a name that holds it. */
export function wiringOf(all: GroupSummary[], search: string): Wiring {
  const found = (name: string): boolean => name.toLowerCase().includes(search.toLowerCase());
  const bound = [...new Set(all.flatMap(({ bindings }) => bindings))].sort();
  // A search for a type that is bound only through a pattern still shows who would hear it.
  const isUnboundType = !bound.some(found) && !all.some(({ name }) => found(name));
  const candidates = isUnboundType && search ? [search] : bound;
  const wires = all
    .flatMap((group) =>
      candidates
        .filter(matcherOf(group.bindings))
        .map((pattern) => ({ pattern, group, implied: !group.bindings.includes(pattern) })),
    )
    .filter(({ pattern, group }) => found(pattern) || found(group.name));
  const wired = new Set(wires.map(({ pattern }) => pattern));
  const patterns = candidates.filter((pattern) => wired.has(pattern));

  // Each group goes level with the middle of what it binds, so that few wires cross.
  const levelOf = ({ bindings }: GroupSummary): number => {
    const places = bindings.map((pattern) => patterns.indexOf(pattern)).filter((place) => place >= 0);
    return places.length > 0 ? places.reduce((a, b) => a + b) / places.length : patterns.length;
  };
  const listeners = new Set(wires.map(({ group }) => group));
  const groups = all
    .filter((group) => listeners.has(group) || found(group.name))
    .sort((a, b) => levelOf(a) - levelOf(b));
  return { patterns, groups, wires };
}
