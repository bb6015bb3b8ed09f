// A plugin that copies its input. `mode` makes it misbehave: 1 fails, 2 waits, which no graph can hold.
#include <NvInfer.h>
#include <cuda_runtime.h>

using namespace nvinfer1;

extern "C" {
int mode = 0;
}

struct Copy : IPluginV2DynamicExt {
    int enqueue(PluginTensorDesc const* in, PluginTensorDesc const*, void const* const* from, void* const* to, void*,
                cudaStream_t stream) noexcept override {
        if (mode == 1) return 1;
        if (mode == 2 && cudaStreamSynchronize(stream)) return cudaGetLastError();
        return cudaMemcpyAsync(to[0], from[0], in[0].dims.d[0] * sizeof(float), cudaMemcpyDeviceToDevice, stream);
    }
    bool supportsFormatCombination(int at, PluginTensorDesc const* all, int, int) noexcept override {
        return all[at].type == DataType::kFLOAT && all[at].format == TensorFormat::kLINEAR;
    }
    DimsExprs getOutputDimensions(int, DimsExprs const* in, int, IExprBuilder&) noexcept override { return in[0]; }
    DataType getOutputDataType(int, DataType const* in, int) const noexcept override { return in[0]; }
    void configurePlugin(DynamicPluginTensorDesc const*, int, DynamicPluginTensorDesc const*, int) noexcept override {}
    size_t getWorkspaceSize(PluginTensorDesc const*, int, PluginTensorDesc const*, int) const noexcept override { return 0; }
    IPluginV2DynamicExt* clone() const noexcept override { return new Copy; }
    char const* getPluginType() const noexcept override { return "TestCopy"; }
    char const* getPluginVersion() const noexcept override { return "1"; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(char const*) noexcept override {}
    int getNbOutputs() const noexcept override { return 1; }
    int initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    size_t getSerializationSize() const noexcept override { return 0; }
    void serialize(void*) const noexcept override {}
    void destroy() noexcept override { delete this; }
};

struct CopyCreator : IPluginCreator {
    PluginFieldCollection fields{0, nullptr};
    char const* getPluginName() const noexcept override { return "TestCopy"; }
    char const* getPluginVersion() const noexcept override { return "1"; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(char const*) noexcept override {}
    PluginFieldCollection const* getFieldNames() noexcept override { return &fields; }
    IPluginV2* createPlugin(char const*, PluginFieldCollection const*) noexcept override { return new Copy; }
    IPluginV2* deserializePlugin(char const*, void const*, size_t) noexcept override { return new Copy; }
};

REGISTER_TENSORRT_PLUGIN(CopyCreator);
