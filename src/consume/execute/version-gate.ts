import { PermanentError } from "../../errors.ts";
import { describe } from "../../support/describe.ts";
import type { VersionContext } from "../handler.ts";
import type { Job } from "../schedule/job.ts";
import type { Route } from "../schedule/route.ts";
import type { VersionSettings } from "../settings.ts";
import { DUPLICATE, type Outcome } from "./attempt.ts";
import { awaitedRerun, Reruns } from "./reruns.ts";

/** For each key of a batch, the version that will be stored once the events so far are handled. */
export type PendingVersions = Map<string, number>;

/** The inbox's transaction, for `currentVersion` to read in. */
export interface GateTransaction {
  open(): Promise<VersionContext>;
}

const NO_TRANSACTION: VersionContext = Object.freeze({ tx: undefined });

/** Compares an event's version with the one that the user has stored. */
export class VersionGate {
  readonly #reruns = new WeakMap<Route, Reruns>();

  /** Undefined lets the job through. */
  async judge(
    gate: VersionSettings,
    job: Job,
    pending?: PendingVersions,
    tx?: GateTransaction,
  ): Promise<Outcome | undefined> {
    const { key, version } = job.event;
    if (key === undefined || version === undefined) {
      throw new PermanentError("The version gate needs an event with a key and a version. Fix its publisher.");
    }
    const ctx = tx ? await tx.open() : NO_TRANSACTION;
    const current = pending?.get(key) ?? (await gate.currentVersion(key, ctx)) ?? undefined;
    if (current !== undefined && !Number.isSafeInteger(current)) {
      throw new TypeError(`currentVersion returned ${describe(current)}; return an integer, undefined or null`);
    }
    const next = current === undefined ? (gate.firstVersion ?? version) : current + 1;
    if (version > next && !gate.skipGaps) return { kind: "early", missing: next };
    const reruns = this.#rerunsOf(job.route);
    if (version >= next || job.tried === "here" || (job.tried === "elsewhere" && version === current)) {
      pending?.set(key, Math.max(version, current ?? version));
      const missing = awaitedRerun(job);
      if (missing !== undefined) return { kind: "early", missing };
      reruns.passed(job);
      return undefined;
    }
    if (current === undefined) {
      throw new PermanentError(`Version ${version} is below firstVersion, ${next}, for an unknown entity. Lower that.`);
    }
    pending?.set(key, current);
    if (!reruns.includes(job, current)) return DUPLICATE;
    job.markTried();
    return undefined;
  }

  #rerunsOf(route: Route): Reruns {
    let reruns = this.#reruns.get(route);
    if (!reruns) {
      reruns = new Reruns(route);
      this.#reruns.set(route, reruns);
    }
    return reruns;
  }
}
