import { PermanentError } from "../errors.ts";
import type { Awaitable } from "../support/async.ts";
import { describe } from "../support/describe.ts";

export interface VersionOptions {
  /** Reads the entity's stored version: undefined or null if it is unknown. Turns the version gate on. */
  currentVersion?: (key: string) => Awaitable<number | null | undefined>;
  /** The version of an unknown entity's first event. Required with `currentVersion`, unless `skipGaps`. */
  firstVersion?: number;
  /** How long an early version waits for a missing one before it is a dead letter. Default 60,000. */
  gapTimeout?: number;
  /** Handles any newer version at once, for a group that hears only some. Default false. */
  skipGaps?: boolean;
}

export type VersionGate = VersionOptions & Required<Pick<VersionOptions, "currentVersion" | "gapTimeout">>;

export const DEFAULT_GAP_TIMEOUT = 60_000;

/**
 * Whether a handler has run on the event, and so may have saved and then failed. When that was elsewhere, or before
 * a replay, the entity may have moved on since, and an older version must not overwrite it.
 */
export type Tried = "never" | "here" | "elsewhere";

/** For each key of a batch, the version that will be stored once the events so far are handled. */
export type PendingVersions = Map<string, number>;

export async function judgeVersion(
  gate: VersionGate,
  { key, version }: { key: string | undefined; version: number | undefined },
  tried: Tried,
  pending?: PendingVersions,
): Promise<"handle" | "duplicate" | { missing: number }> {
  if (key === undefined || version === undefined) {
    throw new PermanentError("The version gate needs an event with a key and a version. Fix its publisher.");
  }
  const current = pending?.get(key) ?? (await gate.currentVersion(key)) ?? undefined;
  if (current !== undefined && !Number.isSafeInteger(current)) {
    throw new TypeError(`currentVersion returned ${describe(current)}; return an integer, undefined or null`);
  }
  const next = current === undefined ? (gate.firstVersion ?? version) : current + 1;
  if (version > next && !gate.skipGaps) return { missing: next };
  if (version >= next || tried === "here" || (tried === "elsewhere" && version === current)) {
    pending?.set(key, Math.max(version, current ?? version));
    return "handle";
  }
  if (current !== undefined) {
    pending?.set(key, current);
    return "duplicate";
  }
  throw new PermanentError(`Version ${version} is below firstVersion, ${next}, for an unknown entity. Lower that.`);
}
