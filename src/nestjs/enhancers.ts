/** Guards, interceptors and pipes around a handler, run by the same part of Nest as GraphQL's resolvers are. */
import {
  type ApplicationConfig,
  type ContextId,
  ExternalContextCreator,
  type ModulesContainer,
  type NestContainer,
} from "@nestjs/core";

export type Call = (data: unknown, ctx: object) => Promise<unknown>;

/** Wraps a method of the provider with this id. A scoped instance comes with the context that it was made for. */
export type Enhance = (instance: object, method: string, providerId: string, contextId?: ContextId) => Call;

const PARAMETERS = "lanebus:parameters";
/** Nest's number for a request's body, which is what pipes are told that the data is. */
const BODY = 3;
/** Any other number. */
const CONTEXT = 0;

/** An exception filter answers a request, and one that swallowed an error here would have its event acked. */
const ENHANCERS = { guards: true, interceptors: true, filters: false };

const ARGUMENTS = {
  exchangeKeyForValue: (type: number, _: unknown, [data, ctx]: unknown[]): unknown => (type === BODY ? data : ctx),
};

export function declareParameters(prototype: object, method: string): void {
  const parameters = { [`${BODY}:0`]: { index: 0, pipes: [] }, [`${CONTEXT}:1`]: { index: 1, pipes: [] } };
  Reflect.defineMetadata(PARAMETERS, parameters, prototype.constructor, method);
}

/** The global enhancers that run are those of `applicationConfig`. */
export function enhancerOf(modules: ModulesContainer, applicationConfig: ApplicationConfig): Enhance {
  const container = { getModules: () => modules, applicationConfig };
  const creator = ExternalContextCreator.fromContainer(container as NestContainer);
  // Nest would pipe the context as well as the data.
  const pipe = creator.getParamValue.bind(creator);
  creator.getParamValue = async (value, metadata, pipes) =>
    metadata.type === BODY ? pipe(value, metadata, pipes) : value;
  return (instance, method, providerId, contextId) => {
    const handler = Reflect.get(instance, method);
    return creator.create(
      instance,
      handler,
      method,
      PARAMETERS,
      ARGUMENTS,
      contextId,
      providerId,
      ENHANCERS,
      "lanebus",
    );
  };
}
