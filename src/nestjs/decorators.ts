import { type Abstract, Inject, type Type } from "@nestjs/common";
import { checkName } from "../event/names.ts";
import type {
  BatchContext,
  BatchOptions,
  Context,
  EventDefinition,
  GroupOptions,
  HandlerOptions,
  InTransaction,
} from "../index.ts";
import { declareParameters } from "./enhancers.ts";
import { LANEBUS } from "./options.ts";

/** Gives a singleton of the application, from whichever module has it. */
export type Lookup = <Provider>(token: Type<Provider> | Abstract<Provider> | string | symbol) => Provider;

/** A decorator runs before any provider exists, so options that need one are given as a function. */
export type Provided<Options> = Options | ((get: Lookup) => Options);

/** Fits only a method that can take these arguments. */
export type HandlerDecorator<Data, Ctx> = <Method extends (data: Data, ctx: Ctx) => unknown>(
  prototype: object,
  name: string,
  descriptor: TypedPropertyDescriptor<Method>,
) => void;

// biome-ignore lint/suspicious/noExplicitAny: a method's decorator cannot see which transaction its class's group has
type AnyTx = any;
type InAny = InTransaction<AnyTx>;

export interface GroupDeclaration {
  readonly name: string;
  readonly options: Provided<GroupOptions> | undefined;
}

export interface HandlerDeclaration {
  readonly kind: "on" | "onBatch";
  readonly event: EventDefinition | string;
  readonly options: Provided<object> | undefined;
}

// Text, so that a library of providers may bring its own copy of lanebus.
const GROUP = "lanebus:group";
const HANDLERS = "lanebus:handlers";
const GLOBAL_ENHANCERS = "lanebus:global-enhancers";
/** Nest's mark of a provider that, as a controller does, takes on the scope of the global enhancers. */
const ENTRY_PROVIDER = "__entryProvider__";

/** Makes a provider's `@On` and `@OnBatch` methods the handlers of a consumer group. */
export function Group(name: string, options?: Provided<GroupOptions<AnyTx>>): ClassDecorator {
  checkName("group name", name);
  return (type) => Reflect.defineMetadata(GROUP, { name, options } satisfies GroupDeclaration, type);
}

/** As `group.on`: the method gets the event's data and its context. */
export function On<Data = unknown>(
  event: EventDefinition<unknown, Data> | string,
  options?: Provided<HandlerOptions<NoInfer<Data>, InAny, AnyTx>>,
): HandlerDecorator<Data, Context<Data, AnyTx> & InAny> {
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
    declareParameters(prototype, method);
  };
}

export function groupOf(type: Type): GroupDeclaration | undefined {
  return Reflect.getMetadata(GROUP, type);
}

export function handlersOf(type: Type, method: string): HandlerDeclaration[] {
  return Reflect.getMetadata(HANDLERS, type.prototype, method) ?? [];
}

export function usesGlobalEnhancers(type: Type): boolean {
  return Reflect.hasMetadata(GLOBAL_ENHANCERS, type);
}
