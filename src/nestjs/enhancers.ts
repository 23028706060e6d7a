/** Guards, interceptors and pipes around a handler, run by the same part of Nest as GraphQL's resolvers are. */
import type { Type } from "@nestjs/common";
import {
  type ApplicationConfig,
  type ContextId,
  ExternalContextCreator,
  type ModulesContainer,
  type NestContainer,
} from "@nestjs/core";
import { invalidOption } from "../support/options.ts";
import { type Call, supervise } from "./supervise.ts";

export type Module = NonNullable<ReturnType<ModulesContainer["get"]>>;

/** Wraps a method of the provider with this id. A scoped instance comes with the context that it was made for. */
export type Enhance = (instance: object, method: string, providerId: string, contextId?: ContextId) => Call;

const PARAMETERS = "lanebus:parameters";
/** Nest's number for a request's body, which is what pipes are told that the data is. */
const BODY = 3;
/** Any other number. */
const CONTEXT = 0;

/** An exception filter answers a request, and one that swallowed an error here would have its event acked. */
const ENHANCERS = { guards: true, interceptors: true, filters: false };

const ENHANCER_KEYS = ["__guards__", "__interceptors__", "__pipes__"];

const ARGUMENTS = {
  exchangeKeyForValue: (type: number, _: unknown, [data, ctx]: unknown[]): unknown => (type === BODY ? data : ctx),
};

/** A timer has no data to pipe, so its method gets the context first. */
export function declareParameters(prototype: object, method: string, hasData: boolean): void {
  const first = hasData ? BODY : CONTEXT;
  const parameters = { [`${first}:0`]: { index: 0, pipes: [] }, [`${CONTEXT}:1`]: { index: 1, pipes: [] } };
  Reflect.defineMetadata(PARAMETERS, parameters, prototype.constructor, method);
}

/** Nest passes over an enhancer's class that it has not constructed, as it has none for a factory's or a value's. */
export function checkEnhancers(type: Type, method: string, module: Module): void {
  for (const target of [type, type.prototype[method]]) {
    for (const enhancer of ENHANCER_KEYS.flatMap((key) => Reflect.getMetadata(key, target) ?? [])) {
      if (typeof enhancer !== "function" || module.injectables.has(enhancer)) continue;
      throw invalidOption(
        `Nest has not constructed ${enhancer.name}, so it would not run. List ${type.name} itself in "providers", or give the decorator an instance.`,
      );
    }
  }
}

/** For the handlers of one module. The global enhancers that run are those of `applicationConfig`. */
export function enhancerOf(modules: ModulesContainer, module: Module, applicationConfig: ApplicationConfig): Enhance {
  const container = { getModules: () => modules, applicationConfig };
  const creator = ExternalContextCreator.fromContainer(container as NestContainer);
  // Nest looks only among providers, and would run a controller's handlers without their guards.
  creator.getContextModuleKey = () => module.token;
  // Nest would pipe the context as well as the data.
  const pipe = creator.getParamValue.bind(creator);
  creator.getParamValue = async (value, metadata, pipes) =>
    metadata.type === BODY ? pipe(value, metadata, pipes) : value;
  return (instance, method, providerId, contextId) =>
    supervise(
      Reflect.get(instance, method),
      (result) => creator.transformToResult(result),
      (handler) =>
        creator.create(instance, handler, method, PARAMETERS, ARGUMENTS, contextId, providerId, ENHANCERS, "lanebus"),
    );
}
