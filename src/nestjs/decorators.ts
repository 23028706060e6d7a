import { type Abstract, Inject, type Type } from "@nestjs/common";
import { checkName } from "../event/names.ts";
import type {
  BatchContext,
  BatchOptions,
  EventDefinition,
  GroupOptions,
  HandlerOptions,
  InTransaction,
  SagaContext,
  SagaOptions,
  ScheduleOptions,
} from "../index.ts";
import { declareParameters } from "./enhancers.ts";
import { LANEBUS } from "./options.ts";

/** Gives a singleton of the application, from whichever module has it. */
export type Lookup = <Provider>(token: Type<Provider> | Abstract<Provider> | string | symbol) => Provider;

/** A decorator runs before any provider exists, so options that need one are given as a function. */
export type Provided<Options> = Options | ((get: Lookup) => Options);

/** Fits only a method that can take these arguments. */
export type HandlerDecorator<Data, Ctx> = Fitting<(data: Data, ctx: Ctx) => unknown>;

export type Fitting<Signature> = <Method extends Signature>(
  prototype: object,
  name: string,
  descriptor: TypedPropertyDescriptor<Method>,
) => void;

// biome-ignore lint/suspicious/noExplicitAny: a method's decorator cannot see which transaction its class's group has
type AnyTx = any;
type AnyState = AnyTx;
type InAny = InTransaction<AnyTx>;

export interface GroupDeclaration {
  readonly name: string;
  readonly options: Provided<object> | undefined;
  readonly isSaga?: boolean;
}

export interface ScheduleDeclaration {
  readonly name: string;
  readonly options: ScheduleOptions;
  readonly event: EventDefinition;
}

export interface HandlerDeclaration {
  readonly kind: "on" | "onBatch" | "onTimer";
  /** For a timer, its name. */
  readonly event: EventDefinition | string;
  readonly options: Provided<object> | undefined;
}

// Text, so that a library of providers may bring its own copy of lanebus.
const GROUP = "lanebus:group";
const HANDLERS = "lanebus:handlers";
const SCHEDULES = "lanebus:schedules";
const GLOBAL_ENHANCERS = "lanebus:global-enhancers";
/** Nest's mark of a provider that, as a controller does, takes on the scope of the global enhancers. */
const ENTRY_PROVIDER = "__entryProvider__";

/** Makes a provider's `@On` and `@OnBatch` methods the handlers of a consumer group. */
export function Group(name: string, options?: Provided<GroupOptions<AnyTx>>): ClassDecorator {
  checkName("group name", name);
  return (type) => Reflect.defineMetadata(GROUP, { name, options } satisfies GroupDeclaration, type);
}

/** As `@Group`, for a saga. Its `@On` and `@OnTimer` methods get a `SagaContext`. */
export function Saga(name: string, options?: Provided<SagaOptions<AnyState, AnyTx>>): ClassDecorator {
  checkName("group name", name);
  return (type) => Reflect.defineMetadata(GROUP, { name, options, isSaga: true } satisfies GroupDeclaration, type);
}

/** As `saga.onTimer`: the method gets the context. */
export function OnTimer(name: string): Fitting<(ctx: SagaContext<AnyState, undefined, AnyTx>) => unknown> {
  checkName("timer name", name);
  return declareHandler({ kind: "onTimer", event: name, options: undefined });
}

/** As `bus.schedule`: the method gets the tick's time, and gives the event's data. Its class needs no other decorator. */
export function Schedule<Input>(
  name: string,
  options: ScheduleOptions,
  event: EventDefinition<Input>,
): Fitting<(due: Date) => Input | PromiseLike<Input>> {
  return (prototype, method) => {
    const others: ScheduleDeclaration[] = Reflect.getOwnMetadata(SCHEDULES, prototype, method) ?? [];
    Reflect.defineMetadata(SCHEDULES, [{ name, options, event }, ...others], prototype, method);
  };
}

/** As `group.on`: the method gets the event's data and its context, which is a `SagaContext` only under `@Saga`. */
export function On<Data = unknown>(
  event: EventDefinition<unknown, Data> | string,
  options?: Provided<HandlerOptions<NoInfer<Data>, InAny, AnyTx>>,
): HandlerDecorator<Data, SagaContext<AnyState, Data, AnyTx>> {
  return declareHandler({ kind: "on", event, options });
}

/** As `group.onBatch`: the method gets the data of several events, and the batch. */
export function OnBatch<Data = unknown>(
  event: EventDefinition<unknown, Data> | string,
  options?: Provided<BatchOptions<NoInfer<Data>, InAny, AnyTx>>,
): HandlerDecorator<Data[], BatchContext<Data, AnyTx> & InAny> {
  return declareHandler({ kind: "onBatch", event, options });
}

/** Runs the application's global guards, interceptors and pipes on this provider's handlers too. */
export function UseGlobalEnhancers(): ClassDecorator {
  return (type) => {
    for (const mark of [GLOBAL_ENHANCERS, ENTRY_PROVIDER]) Reflect.defineMetadata(mark, true, type);
  };
}

/** Injects the `Bus`. What it publishes while a handler runs carries that event's correlation on. */
export function InjectBus(): PropertyDecorator & ParameterDecorator {
  return Inject(LANEBUS);
}

/** Kept by the method's name, since another decorator may replace its function. */
function declareHandler(declaration: HandlerDeclaration): (prototype: object, method: string) => void {
  return (prototype, method) => {
    const others: HandlerDeclaration[] = Reflect.getOwnMetadata(HANDLERS, prototype, method) ?? [];
    Reflect.defineMetadata(HANDLERS, [declaration, ...others], prototype, method);
    declareParameters(prototype, method, declaration.kind !== "onTimer");
  };
}

export function groupOf(type: Type): GroupDeclaration | undefined {
  return Reflect.getMetadata(GROUP, type);
}

export function handlersOf(type: Type, method: string): HandlerDeclaration[] {
  return Reflect.getMetadata(HANDLERS, type.prototype, method) ?? [];
}

export function schedulesOf(type: Type, method: string): ScheduleDeclaration[] {
  return Reflect.getMetadata(SCHEDULES, type.prototype, method) ?? [];
}

export function usesGlobalEnhancers(type: Type): boolean {
  return Reflect.hasMetadata(GLOBAL_ENHANCERS, type);
}
