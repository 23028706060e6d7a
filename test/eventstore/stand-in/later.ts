/** How later servers' answers differ from those of 5.0.11. This follows their source: none was recorded. */
import { originalOf, type Resolved, TOMBSTONE } from "./store.ts";
import type { Subscription } from "./subscription.ts";

const VERSIONS = ["5.0.11", "21.10", "26.1"] as const;
export type Version = (typeof VERSIONS)[number];

const NO_ID = "00000000-0000-0000-0000-000000000000";

export function versionOf(text = "5.0.11"): Version {
  const version = VERSIONS.find((each) => each === text);
  if (!version) throw new Error(`The stand-in has no version "${text}". It has: ${VERSIONS.join(", ")}.`);
  return version;
}

export function serverInfo(version: Version) {
  if (version === "5.0.11") return { esVersion: "5.0.11.0", state: "master", projectionsMode: "None" };
  const info = { esVersion: `${version}.1`, state: "leader", features: { atomPub: true }, authentication: null };
  return version === "26.1" ? { dbVersion: info.esVersion, ...info } : info;
}

/** From 21.10, a member with no value is null and not absent. From 26.1, a link whose target is gone has them all. */
export function laterEntry<Entry extends object>(version: Version, entry: Entry, resolved: Resolved, isRich: boolean) {
  if (version === "5.0.11") return entry;
  const { number, stream, metadata, time } = originalOf(resolved);
  const added: Record<string, unknown> = { retryCount: resolved.retries ?? null };
  if (isRich && !resolved.event && version === "26.1") {
    const unset = { eventId: NO_ID, eventType: null, eventNumber: 0, streamId: null, isJson: false };
    Object.assign(added, unset, { linkMetaData: metadata, positionEventNumber: number, positionStreamId: stream });
  }
  if (isRich && (resolved.event || version === "26.1")) {
    for (const name of ["data", "metaData", "linkMetaData"]) added[name] ??= Object(entry)[name] ?? null;
  }
  if (version === "26.1") added.updated = new Date(time).toISOString();
  return Object.assign(entry, added);
}

/** Positions are text now, and the old numbers say 0 where there is none. */
export function laterCounters(version: Version, subscription: Subscription, parkedMessageCount: number) {
  if (version === "5.0.11") return {};
  const { lastProcessedEventNumber: checkpoint, lastKnownEventNumber: last } = subscription.counters();
  const text = (number: number) => (number < 0 ? null : String(number === TOMBSTONE ? 2n ** 63n - 1n : number));
  return {
    config: { ...subscription.config, startPosition: String(subscription.config.startFrom) },
    lastProcessedEventNumber: Math.max(0, checkpoint),
    lastCheckpointedEventPosition: text(checkpoint),
    lastKnownEventNumber: Math.max(0, last),
    lastKnownEventPosition: text(last),
    parkedMessageCount,
  };
}

export function laterHeaders(version: Version, headers: Record<string, string> | undefined) {
  const current = version === "26.1" && headers?.["es-currentversion"];
  return current ? { ...headers, "kurrent-currentversion": current } : headers;
}
