export { type Bus, createBus } from "./bus/bus.ts";
export type {
  DeadLetters,
  LetterChoice,
  LetterSnapshot,
  ListOptions,
  ParkedCounts,
  TakeOptions,
} from "./bus/dead-letters.ts";
export type { DeleteNamespaceOptions } from "./bus/delete-namespace.ts";
export type { BusDescription, GroupDescription, HandlerDescription } from "./bus/description.ts";
export type { Group, GroupStatus } from "./bus/group.ts";
export type { BatchOptions, GroupOptions, HandlerOptions } from "./bus/group-options.ts";
export type { KeyInGroup } from "./bus/key-search.ts";
export type { LetterFilter } from "./bus/letter-filter.ts";
export type { BusOptions, Middleware } from "./bus/options.ts";
export type { RefusedEvent, RefusedEvents } from "./bus/refused.ts";
export type { InstanceReport } from "./bus/report.ts";
export type { ResetOptions, ResetSummary } from "./bus/reset.ts";
export type { Saga, SagaHandler, TimerHandler } from "./bus/saga.ts";
export type { SagaOptions } from "./bus/saga-options.ts";
export type { ScheduleOptions, ScheduleSummary } from "./bus/schedules.ts";
export type { GroupSummary, Health, Stats, StatsOptions } from "./bus/status.ts";
export type { TailOptions } from "./bus/tail.ts";
export type {
  BatchContext,
  BatchHandler,
  Context,
  Decoded,
  Failure,
  FailureReason,
  Filter,
  GroupRef,
  Handler,
  InTransaction,
  VersionContext,
} from "./consume/handler.ts";
export type { Hooks, Logger } from "./consume/observe/reporter.ts";
export type { StuckKey } from "./consume/observe/stuck.ts";
export type { RateLimitOptions } from "./consume/settings.ts";
export type { DeadLetter } from "./consume/settle/dead-letter.ts";
export type { RetryOptions } from "./consume/settle/retry.ts";
export { type ErrorCode, LanebusError, PermanentError, RetryableError } from "./errors.ts";
export {
  type DataOf,
  defineEvent,
  type EventDefinition,
  type EventOptions,
  type InputOf,
  type Upcaster,
} from "./event/define.ts";
export type { BusEvent, Metadata } from "./event/envelope.ts";
export type { Jsonified } from "./event/json.ts";
export type * from "./port/store.ts";
export type * from "./port/transport.ts";
export type { OutgoingEvent, Published } from "./publish/publisher.ts";
export type { PublishOptions } from "./publish/request.ts";
export type { SagaContext } from "./saga/draft.ts";
export type { SagaKey } from "./saga/inspect.ts";
export type { Clock } from "./support/clock.ts";
export { type MemoryOptions, memory } from "./transports/memory/index.ts";
