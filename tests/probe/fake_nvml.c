/* Stands in for libnvidia-ml, so that the real pynvml binding runs without a GPU.
 * FAKE_<QUERY>=<NVML error code> makes that query fail; FAKE_COUNT and FAKE_MODEL set those answers. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { const char *name, *uuid; unsigned long long total, free; } Device;
typedef struct { unsigned long long total, free, used; } Memory;

static Device devices[] = {
    {"NVIDIA H100 80GB HBM3", "GPU-aaaa1111", 85000000000ULL, 84000000000ULL},
    {"NVIDIA GeForce RTX 5090", "GPU-bbbb2222", 34000000000ULL, 2000000000ULL},
    {"NVIDIA H100 80GB HBM3 MIG 1g.10gb", "MIG-cccc3333", 10000000000ULL, 9000000000ULL},
};

static int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

int nvmlInitWithFlags(unsigned flags) { return setting("FAKE_INIT", 0); }
int nvmlShutdown(void) { return 0; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "580.65");
    return setting("FAKE_DRIVER", 0);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = setting("FAKE_COUNT", 2);
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **handle) {
    *handle = &devices[index];
    return index == 0 ? setting("FAKE_FIRST_HANDLE", 0) : 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **handle) {
    *handle = &devices[2];
    return strcmp(uuid, devices[2].uuid) == 0 ? 0 : 6;
}

int nvmlDeviceGetName(Device *device, char *text, unsigned size) {
    snprintf(text, size, "%s", getenv("FAKE_GARBLED_NAME") ? "\xf8\x95" : device->name);
    return 0;
}

int nvmlDeviceGetUUID(Device *device, char *text, unsigned size) {
    snprintf(text, size, "%s", device->uuid);
    return 0;
}

int nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) {
    if (!getenv("FAKE_ZERO_MEMORY")) *memory = (Memory){device->total, device->free, device->total - device->free};
    return setting("FAKE_MEMORY", 0);
}

#ifndef OLD_DRIVER
int nvmlDeviceGetDriverModel_v2(Device *device, unsigned *current, unsigned *pending) {
    *current = *pending = setting("FAKE_MODEL", 0);
    return getenv("FAKE_MODEL") ? 0 : 3;
}

int nvmlDeviceGetDriverModel(Device *device, unsigned *current, unsigned *pending) {
    return nvmlDeviceGetDriverModel_v2(device, current, pending);
}
#endif
