import { LanebusError } from "../../../errors.ts";
import { escapeName } from "../../../kit/names.ts";
import { unsupported } from "../../../port/errors.ts";
import { describe } from "../../../support/describe.ts";
import { NAME } from "../client/errors.ts";

/** Even when they are encoded, the server reads these as parts of the URL, and so acts on another stream. */
const UNADDRESSABLE = /[/\\?#%\p{Cc}\p{Cs}]|^\.{1,2}$/u;

export function checkStream(stream: string): void {
  if (stream === "$all") {
    throw unsupported(NAME, `external: "$all"`, `Name one stream, such as the category stream "$ce-ticket".`);
  }
  // KurrentDB serves these only as a gRPC filter on $all. Over HTTP they look like streams that stay empty.
  if (/^\$idx-(all$|ce-|et-|user-)/.test(stream)) {
    const remedy = `Secondary indexes cannot be read over HTTP. Use a projection's stream, such as "$ce-ticket".`;
    throw unsupported(NAME, `external: ${describe(stream)}`, remedy);
  }
  if (!UNADDRESSABLE.test(stream)) return;
  throw new LanebusError(
    "INVALID_NAME",
    `Event Store's HTTP API cannot address the stream ${describe(stream)}. Use a name without / \\ ? # % and control characters.`,
  );
}

/** The server joins the two names with "::", and so mixes up "x::y" and "z" with "x" and "y::z". */
export function checkSubscription(stream: string, name: string): void {
  if (!UNADDRESSABLE.test(name) && !/::|^:/.test(name) && !stream.includes("::")) return;
  throw new LanebusError(
    "INVALID_NAME",
    `Event Store cannot tell the subscription ${describe(name)} of ${describe(stream)} from others. Use names without "::", / \\ ? # and %.`,
  );
}

/** The streams that lanebus writes, all in the category "lanebus". Part of the stored format. */
export function ownStream(namespace: string, key: string): string {
  return `lanebus-${escapeName(namespace)}.${key}`;
}

export function defaultSubscription(namespace: string, group: string): string {
  return namespace === "default" ? group : `${group}@${namespace}`;
}

export function parkedStream(stream: string, subscription: string): string {
  return `$persistentsubscription-${stream}::${subscription}-parked`;
}
