/** Everything that a driver needs, so that one outside this package uses nothing private. */
export { type ErrorCode, hasCode, LanebusError } from "./errors.ts";
export { BrokerClock } from "./kit/broker-clock.ts";
export { invalidAsOf, lastNumber } from "./kit/dead-letters.ts";
export { logTransport } from "./kit/log/connection.ts";
export { escapeName, unescapeName } from "./kit/names.ts";
export * from "./kit/options.ts";
export * from "./port/driver.ts";
export { asBrokerError, asOutage, checkFormat, unavailable, unknownNamespace, unsupported } from "./port/errors.ts";
export type { Page, Pages } from "./port/route-store.ts";
export type * from "./port/store.ts";
export type * from "./port/transport.ts";
export { LEASE_TIME, MAX_NOTE_SIZE } from "./port/transport.ts";
export { Condition, onAbort } from "./support/async.ts";
export { redact } from "./support/describe.ts";
export * from "./support/options.ts";
export { sleep } from "./support/time.ts";
