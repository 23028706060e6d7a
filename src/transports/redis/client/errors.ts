import { type ErrorCode, LanebusError, messageOf, redact, unavailable } from "../../../driver.ts";

const REFUSALS: readonly [pattern: RegExp, code: ErrorCode, remedy: string][] = [
  [
    /WRONGPASS|NOAUTH|NOPERM|^DENIED|ACL failure|user executing the script/,
    "ACCESS_DENIED",
    "Check the login, and the user's ACL rules.",
  ],
  [/^OOM|^MISCONF.*space/, "BROKER_FULL", "It is full. Let the groups catch up, or give it more room."],
  [
    /^MISCONF|^WRONGTYPE|DB index|SELECT is not allowed|unknown command/,
    "BROKER_REFUSED",
    "Check the URL, and the server's configuration.",
  ],
];

export function translate(error: unknown): LanebusError {
  if (error instanceof LanebusError) return error;
  // The cause is left out, since the client puts the command's arguments on it: a password, or events.
  const text = redact(messageOf(error)).replace(/\.?( script: .*)?$/s, "");
  const [, code, remedy] = REFUSALS.find(([pattern]) => pattern.test(text)) ?? [];
  return code
    ? new LanebusError(code, `Redis refused: ${text}. ${remedy}`)
    : unavailable(`Redis cannot be used: ${text}`);
}

/** Of the text of `INFO`. */
export function infoField(info: string, name: string): string | undefined {
  return new RegExp(`^${name}:(.*)`, "m").exec(info)?.[1];
}

/** Why events are not safe on a server. Hosted services block `CONFIG`, so this goes by `INFO`. */
export function objectionTo(info: string, volatile = false): LanebusError | undefined {
  const [version, policy] = [infoField(info, "redis_version"), infoField(info, "maxmemory_policy")];
  if (Number.parseInt(version ?? "", 10) < 7)
    return new LanebusError("UNSUPPORTED", `lanebus needs Redis 7 or later, or Valkey, and this server is ${version}.`);
  const refusal = (text: string): LanebusError => new LanebusError("BROKER_REFUSED", `This Redis server ${text}`);
  if (policy?.startsWith("allkeys"))
    return refusal(
      `has maxmemory-policy ${policy}, so it deletes events when it is full. Set maxmemory-policy noeviction.`,
    );
  if (volatile || infoField(info, "aof_enabled") === "1") return undefined;
  return refusal(
    "has appendonly no, so a restart loses confirmed events. Set appendonly yes, or accept the loss with ?volatile=true in the URL or the option volatile: true.",
  );
}
