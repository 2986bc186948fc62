// Stands in for csrc/launcher/dsl_runtime.cpp: it passes each launch to Python, and runs nothing.
#include <cstring>

extern "C" {

void (*on_launch)(const void* config, const char* kernel);

int _cudaLaunchKernelEx(const void* config, const char* kernel) { return on_launch(config, kernel), 0; }
int _cudaLibraryGetKernel(const char** kernel, void*, const char* name) { return *kernel = strdup(name), 0; }
int _cudaLibraryLoadData(void** library) { return *library = &on_launch, 0; }
int _cudaGetDevice(int* device) { return *device = 0; }
int _cudaDeviceGetAttribute(int* value) { return *value = 227 * 1024, 0; }
int _cuKernelGetAttribute(int* value) { return *value = 0; }
int _cudaFuncSetAttribute() { return 0; }
int _cudaKernelSetAttributeForDevice() { return 0; }
int _cuTensorMapEncodeTiled() { return 0; }
void cuda_dialect_assert_success() {}

}  // extern "C"
