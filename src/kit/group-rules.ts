/** What every registry of groups does alike, however it stores its records. */
import { LanebusError, unknownGroup } from "../errors.ts";
import { matcherOf } from "../event/patterns.ts";
import type { GroupSpec } from "../port/transport.ts";
import { aFlag, among, aString, optional, type Shape } from "../support/shapes.ts";

type GroupKind = Pick<GroupSpec, "mode" | "external">;

export interface StoredGroup extends GroupKind {
  readonly name: string;
  /** Tells what this group has stored from what a deleted group of the same name left. */
  readonly incarnation: string;
  /** It took the place of a deleted group, whose inbox ids do not count for it. 0.1.0 never sets this. */
  readonly successor?: boolean | undefined;
  /** New at each reset. The inbox ids from before it do not count. */
  readonly reset?: string | undefined;
  /** A reset is under way, or was cut short. No instance may work. */
  readonly resetting?: boolean | undefined;
  /** A tombstone. It tells running instances a deletion from a broker that lost its data. */
  readonly deleted?: boolean;
}

export const storedGroupFields: { [Field in keyof StoredGroup]-?: Shape<StoredGroup[Field]> } = {
  name: aString,
  mode: among("ordered", "unordered", "broadcast"),
  external: optional(aString),
  incarnation: aString,
  successor: optional(aFlag),
  reset: optional(aString),
  resetting: optional(aFlag),
  deleted: optional(aFlag),
};

/** A tombstone counts as no group. */
export function existing<Group extends StoredGroup>(name: string, stored: Group | undefined): Group {
  if (!stored || stored.deleted) throw unknownGroup(name);
  return stored;
}

export function checkResettable({ name, mode }: StoredGroup): void {
  if (mode !== "broadcast") return;
  const message = `Group "${name}" is a broadcast group, so it has no position to reset. With from: "beginning", each instance reads the history as it starts.`;
  throw new LanebusError("UNSUPPORTED", message);
}

/** Declaring only adds bindings, since instances of an older version may still need theirs. */
export function mergeBindings(stored: GroupKind, bindings: readonly string[], spec: GroupSpec): string[] {
  if (stored.mode === spec.mode && stored.external === spec.external) {
    return [...new Set([...bindings, ...spec.bindings])].sort();
  }
  // These settings decide where a group's backlog is kept, so they cannot change under it.
  throw new LanebusError(
    "CONFLICT",
    `Group "${spec.name}" was created with ${describeKind(stored)}, but this bus asks for ${describeKind(spec)}. Use a new group name, or let its backlog drain, free its parked keys and call deleteGroup().`,
  );
}

/** A pattern that the group does not hear is no error, so that unbinding can be run again. */
export function withoutBinding(group: string, bindings: readonly string[], pattern: string): string[] {
  if (bindings.includes(pattern) || !matcherOf(bindings)(pattern)) return bindings.filter((other) => other !== pattern);
  throw new LanebusError(
    "INVALID_OPTION",
    `Group "${group}" hears "${pattern}" through a wider pattern. Unbind that one; its bindings are: ${bindings.join(", ")}.`,
  );
}

function describeKind({ mode, external }: GroupKind): string {
  if (external !== undefined) return `external: "${external}" ${mode === "ordered" ? "with" : "without"} a key`;
  return mode === "broadcast" ? "broadcast: true" : `ordered: ${mode === "ordered"}`;
}
