/** Finds the providers that handle events. */
import type { Type } from "@nestjs/common";
import {
  ContextIdFactory,
  type DiscoveryService,
  MetadataScanner,
  ModuleRef,
  type ModulesContainer,
} from "@nestjs/core";
import { invalidOption } from "../support/options.ts";
import { type GroupDeclaration, groupOf, type HandlerDeclaration, handlersOf, type Lookup } from "./decorators.ts";
import type { Enhance, Module } from "./enhancers.ts";
import type { Call } from "./supervise.ts";

type Wrapper = ReturnType<DiscoveryService["getProviders"]>[number];

/** A provider with `@Group`. */
export interface Subscriber {
  readonly type: Type;
  readonly module: Module;
  readonly group: GroupDeclaration;
  readonly handlers: readonly (HandlerDeclaration & { readonly method: string })[];
  readonly get: Lookup;
  callOf(method: string, enhance: Enhance): Call;
}

interface Provider {
  readonly module: Module;
  readonly wrapper: Wrapper;
  readonly type: Type;
  readonly methods: readonly string[];
}

/** The providers and controllers that have a class. A singleton comes once, under whichever token is first. */
export function* providersOf(modules: ModulesContainer): Generator<Provider> {
  const scanner = new MetadataScanner();
  const singletons = new Set<unknown>();
  for (const module of modules.values()) {
    for (const wrapper of [...module.providers.values(), ...module.controllers.values()]) {
      const type = classOf(wrapper);
      if (!type?.prototype || wrapper.isAlias || singletons.has(wrapper.instance)) continue;
      if (isSingleton(wrapper)) singletons.add(wrapper.instance);
      yield { module, wrapper, type, methods: scanner.getAllMethodNames(type.prototype) };
    }
  }
}

export function findSubscribers(modules: ModulesContainer): Subscriber[] {
  const subscribers: Subscriber[] = [];
  for (const { module, wrapper, type, methods } of providersOf(modules)) {
    const handlers = methods.flatMap((method) => handlersOf(type, method).map((handler) => ({ ...handler, method })));
    const group = groupOf(type);
    if (!group && handlers.length === 0) continue;
    if (!group) throw invalidOption(`${type.name} has event handlers, but no group. Add @Group("name") to the class.`);
    if (handlers.length === 0) throw invalidOption(`${type.name} has @Group, but no method with @On or @OnBatch.`);
    const twin = subscribers.find((other) => other.type === type);
    if (twin) {
      throw invalidOption(
        `${type.name} is provided twice, by ${twin.module.name} and by ${module.name}. Provide it once, and export it from there.`,
      );
    }
    const moduleRef: ModuleRef = module.getProviderByKey<ModuleRef>(ModuleRef).instance;
    subscribers.push({
      type,
      module,
      group,
      handlers,
      get: (token) => moduleRef.get(token, { strict: false }),
      callOf: (method, enhance) =>
        isSingleton(wrapper)
          ? enhance(wrapper.instance as object, method, wrapper.id)
          : scopedCall(moduleRef, wrapper, method, enhance),
    });
  }
  return subscribers;
}

export function isSingleton(wrapper: Wrapper): boolean {
  return wrapper.isDependencyTreeStatic() && !wrapper.isTransient;
}

/** What a scoped factory makes is known only by its token. */
function classOf(wrapper: Wrapper): Type | undefined {
  const type = isSingleton(wrapper) ? wrapper.instance?.constructor : wrapper.inject ? wrapper.token : wrapper.metatype;
  return typeof type === "function" ? type : undefined;
}

/** Each call is a request of its own, whose `REQUEST` is the handler's context. */
function scopedCall(moduleRef: ModuleRef, { token, id }: Wrapper, method: string, enhance: Enhance): Call {
  return async (data, ctx) => {
    const contextId = ContextIdFactory.create();
    moduleRef.registerRequestByContextId(ctx, contextId);
    const instance: object = await moduleRef.resolve(token, contextId, { strict: true });
    return enhance(instance, method, id, contextId)(data, ctx);
  };
}
